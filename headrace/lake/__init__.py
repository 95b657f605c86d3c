"""Finding, indexing, reading and caching tables, on disk or in remote storage."""
