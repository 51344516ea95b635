"""The torch.compile backend and its patterns."""
