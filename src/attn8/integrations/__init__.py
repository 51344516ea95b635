"""The public way into transformers, and the paths that stored objects name."""
