"""The model half of each built-in task: its model, loss and metrics."""
