"""A precision for each layer, and the measurements that choose it."""
