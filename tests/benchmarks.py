"""Keeps the released `python -m tests.benchmarks.NAME` working. The code is in `benchmarks/`."""

from benchmarks import __path__ as __path__
