"""Arithmetic on plain values: which sample reaches which rank at which step."""
