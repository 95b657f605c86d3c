"""Decoders that turn an image's stored bytes into pixels."""
