"""Loads checkpoints from a hub or a folder, and writes their 8-bit copies."""
