"""Finds what a task reads: the rows and columns of each table, for training and for validation."""
