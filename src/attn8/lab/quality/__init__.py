"""What low precision does to the output of real models."""
