"""The data half of each built-in task: its columns, and how rows become arrays."""
