"""Tokenising and padding text."""
