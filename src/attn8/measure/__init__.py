"""Timing and describing runs."""
