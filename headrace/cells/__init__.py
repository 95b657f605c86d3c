"""Gets the file that a cell holds or names, for every field that decodes files."""
