"""Build labels, tasks and splits from a hospital's export or a public data set (Section 2)."""
