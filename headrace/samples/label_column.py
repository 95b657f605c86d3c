from headrace.samples.classes import ClassNumbers  # noqa: F401
