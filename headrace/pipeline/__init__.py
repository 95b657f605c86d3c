"""The pipeline that a user holds, and how it is put together from settings."""
