"""Which transforms of each library have a fast path, and as which operations. No library is imported for this."""
