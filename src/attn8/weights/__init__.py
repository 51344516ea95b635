"""Weights in 8 bits: their format, who holds them, and the layers that use them."""
