"""Builds the batches of a ticket, and keeps track of its bad rows and its time."""
