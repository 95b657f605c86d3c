"""Turns folders and lists of samples into partitioned parquet."""
