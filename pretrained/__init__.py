"""Turn the value of --init into an encoder."""
