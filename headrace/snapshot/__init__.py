"""Snapshots: a copy of a table, as ordinary parquet, with the transforms that never change already applied."""
