"""attn8 inside transformers, which importing these modules loads."""
