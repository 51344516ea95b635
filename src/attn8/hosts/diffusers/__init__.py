"""attn8 inside diffusers, which importing these modules loads."""
