"""How Headrace's modules are found beside a user's own of the same name."""
