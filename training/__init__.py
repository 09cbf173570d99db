"""The training scripts and predict.py call this package for devices, data, checkpoints and leakage checks."""
