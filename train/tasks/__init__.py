"""The model half of each task: its model, loss and metrics."""
