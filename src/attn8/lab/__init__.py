"""Measures speed, memory and quality: what `check`, `bench`, `eval` and the demo are made of."""
