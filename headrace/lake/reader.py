from headrace.lake.source import SOURCE, Source, count_threads

__all__ = ["SOURCE", "Reader", "count_threads"]

Reader = Source
