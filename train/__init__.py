"""Models, the training loop, checkpoints and their launch on Ray Train."""
