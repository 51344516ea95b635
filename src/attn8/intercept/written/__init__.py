"""Attention that a model writes out as two matrix products and a softmax."""
