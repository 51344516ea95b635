"""Attention and quantization in plain PyTorch."""
