"""What lies between convolutions: images with their channels last, and steps yet to be applied."""
