from headrace.samples.task_columns import files_read  # noqa: F401
