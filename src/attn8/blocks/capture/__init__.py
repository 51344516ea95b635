"""Runs a block's code on proxies, which gives its graph and the guards under which that holds."""
