"""These modules read tables, parse times, write files atomically and report command-line errors."""
