"""Which row reaches which rank at which step. Arithmetic on plain values, with nothing but NumPy."""
