"""How Headrace's modules are found: beside a user's own of the same name, and under their former names."""
