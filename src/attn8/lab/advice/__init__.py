"""attn8.check: whether attn8 helps one job. It needs none of the extras."""
