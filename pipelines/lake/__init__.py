"""Finding, indexing and reading tables, on disk or in remote storage."""
