"""Brings a model's blocks to attn8.blocks: what they hold, what they are called with, and when."""
