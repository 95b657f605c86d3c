"""Streaming tickets through the actor pool, and the finished batches to the ranks."""
