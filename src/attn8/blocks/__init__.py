"""Fused blocks: a block's code is captured as a graph, lowered by passes, checked, and run."""
