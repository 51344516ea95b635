"""The public ways into transformers and diffusers."""
