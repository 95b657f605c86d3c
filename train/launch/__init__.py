"""Running a job's ranks on Ray Train: where they go, how they are watched, and how they are restarted."""
