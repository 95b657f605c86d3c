"""Opens one of Hugging Face's language models for `headrace predict`, in place of a run's `model.pt`."""

from hashlib import sha256
from pathlib import Path
from typing import Any

from headrace.config.extras import optional
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError, first_line
from headrace.fields.added import task_class
from headrace.text.vocabulary import load_tokenizer
from train.models.text import SMALL_TRANSFORMER
from train.state.tokenizers import check_published_tokenizer
from train.workflows.loading import EACH_ROW_ONCE

_LONGEST_AUTO_WINDOW = 4096  # tokens. The logits of a whole context of 128k would fill any GPU
_NAMES_OF_CONTEXT = ("max_position_embeddings", "max_seq_len")


def names_published_model(settings: RunSettings) -> bool:
    """Only a language model needs nothing that a run would have recorded, such as its classes."""
    model = settings.model
    return model.pretrained and not model.target and model.name != SMALL_TRANSFORMER and task_class(settings).packs_rows


def open_published(settings: RunSettings) -> tuple[RunSettings, dict[str, Any], str]:
    """The settings under which the model reads the table, the facts that build it, and a mark of its weights.

    Its own tokenizer and length of context stand in for the settings that the user has left out.
    """
    name, text = settings.model.name, settings.text
    if settings.data.is_stand_in:
        raise HeadraceError("Give the table to run the model on: data.path=…")
    try:
        config = optional("transformers", f"model={name}").AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise HeadraceError(f"Cannot open model={name}: {first_line(error)}") from None
    if tokenizer := text.tokenizer or (None if text.vocab_size else name):
        check_published_tokenizer(tokenizer, name)
    contexts = (getattr(config.get_text_config(), own, None) or 0 for own in _NAMES_OF_CONTEXT)
    context = next((own for own in contexts if own > 0), _LONGEST_AUTO_WINDOW)
    max_length = min(context, _LONGEST_AUTO_WINDOW) if text.is_auto("max_length") else text.max_length
    facts: dict[str, Any] = {"task": settings.task.name, "classes": [], "counters": [], "max_length": max_length}
    facts["vocab_size"] = text.vocab_size or len(load_tokenizer(tokenizer or name))
    changes = EACH_ROW_ONCE | {"text.tokenizer": tokenizer, "text.max_length": max_length}
    return settings.changed(changes), facts, _mark(settings, getattr(config, "_commit_hash", None))


def _mark(settings: RunSettings, commit: str | None) -> str:
    """A model on the hub is known by its commit, and one in a folder by the sizes and times of its files."""
    folder = Path(settings.model.name)
    paths = sorted(path for path in folder.iterdir() if path.is_file()) if folder.is_absolute() else []
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return sha256(repr([files or (settings.model.name, commit), settings.model.args]).encode()).hexdigest()[:12]
