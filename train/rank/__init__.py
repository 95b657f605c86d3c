"""What one rank does: the training loop and its parts. Nothing here imports Ray."""
