from headrace.samples.base import IGNORED, Runs  # noqa: F401
