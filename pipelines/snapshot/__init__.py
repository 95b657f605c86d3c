"""Runs the static steps once, into ordinary parquet."""
