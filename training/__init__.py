"""The training scripts call this package for their flags, data, run directory and validation."""
