"""Hugging Face's `Trainer`, fed by a pipeline instead of a dataset."""

from headrace.loader.huggingface.trainer import STATE_FILE, Trainer

__all__ = ["STATE_FILE", "Trainer"]
