"""What a call asks for, and whether that makes sense. No tensor values are read."""
