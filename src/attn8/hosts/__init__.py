"""attn8 inside other people's models and programs."""
