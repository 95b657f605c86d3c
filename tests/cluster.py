"""Keeps the released `python -m tests.cluster.soak` working. The code is in `tests/system/`."""

from tests.system import __path__ as __path__
