"""Decodes parts of sounds and of videos. Their packages are extras, and are imported on first use."""
