"""Reads byte ranges from S3 without passing them through s3fs, whose one thread would limit a whole node."""
