"""The data half of each task: its columns, and how rows become arrays."""
