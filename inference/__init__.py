"""Turn a model and rows of scans into features, risks and heatmaps."""
