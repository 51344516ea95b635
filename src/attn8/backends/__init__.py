"""The implementations that a call can run on."""
