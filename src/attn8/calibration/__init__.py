"""Takes a model's weights from 8 bits to 4, by what its layers are given. It knows no host."""
