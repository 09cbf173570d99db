"""Turn predictions into tables and figures. Nothing here imports torch."""
