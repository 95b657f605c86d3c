"""The built-in models, and the loading of other people's."""
