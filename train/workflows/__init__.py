"""What the commands do from start to finish: fit, evaluate, search, and time a model."""
