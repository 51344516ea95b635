"""From a captured graph to a program. Each pass has one purpose, and sees no weight's values."""
