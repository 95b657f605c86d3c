"""The compiled kernel, which decodes JPEGs and gathers columns for a whole ticket with the GIL released."""
