"""Linear layers in 8 bits, on the CPU kernel's packers and products."""
