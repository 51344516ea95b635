"""Fused blocks: tracing one, lowering it to native steps, checking it and running it."""
