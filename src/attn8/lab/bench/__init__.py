"""The benchmark suite: a config, a runner and a result."""
