"""From predictions to tables and figures. Nothing here imports torch."""
