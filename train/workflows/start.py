"""What a run takes from the model that it starts from. That is settled once, and kept in the run's recipe."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import yaml

from headrace.config.targets import walk
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.urls import redact_url
from train.state.checkpoints import read_model_file
from train.state.run_dir import RunDir
from train.state.tokenizers import check_published_tokenizer, check_saved_tokenizer

START = "the start"  # its name in a recipe


def new_start(settings: RunSettings, facts: Mapping[str, Any], run: RunDir) -> dict[str, Any]:
    """Where a new run's weights come from, and under `facts` the normalisation that they bring.

    Raises if they were trained with another tokenizer. It imports Torch only if there are such weights.
    """
    model, tokenizer = settings.model, facts.get("tokenizer")
    start: dict[str, Any] = {"pretrained": model.pretrained, "init_from": model.init_from, "facts": {}}
    needs_normalisation = "mean" in facts and not _has_own_normalize(settings)
    if model.init_from:
        saved = read_model_file(run.storage, model.init_from)
        check_saved_tokenizer(tokenizer, saved)
        start["digest"] = _digest(run, model.init_from)
        if needs_normalisation and "mean" in saved:
            start["facts"] = {"mean": saved["mean"], "std": saved["std"]}
        if size := saved.get("built_for", {}).get("image_size"):  # for which its layers were built
            start["built_for"] = {"image_size": size}
    elif model.args.get("pretrained", model.pretrained) and not model.target:
        from train.models.normalisation import published_normalisation
        from train.models.text import SMALL_TRANSFORMER

        text_model = model.text if "mean" in facts else model.name
        if tokenizer and text_model != SMALL_TRANSFORMER:
            check_published_tokenizer(tokenizer, text_model)
        if needs_normalisation and (published := published_normalisation(model)):
            start["facts"] = {"mean": list(published.mean), "std": list(published.std)}
    return start


def facts_from(start: Mapping[str, Any], settings: RunSettings) -> dict[str, Any]:
    """The normalisation that a run's first weights brought, unless its transforms have since been given their own."""
    return {} if _has_own_normalize(settings) else start["facts"]


def _has_own_normalize(settings: RunSettings) -> bool:
    """Whether the user chose a normalisation. The one that timm's factories add unasked is not such a choice."""
    return any(
        str(target["_target_"]).endswith(".Normalize")
        or (str(target["_target_"]).startswith("timm.") and target.keys() & {"mean", "std"})
        for target in walk([settings.augment, settings.val_augment, settings.views])
    )


def _digest(run: RunDir, url: str) -> str | None:
    try:
        return sha256(run.storage.read(url)).hexdigest()[:12]
    except (FileNotFoundError, IsADirectoryError):
        return None


def recorded_start(settings: RunSettings, recipe: Mapping[str, Any], run: RunDir) -> dict[str, Any]:
    """The start of a run that is resumed. Raises if the settings ask for other weights, which a resume cannot take."""
    start, model = recipe.get(START) or _start_of_an_older_run(run), settings.model
    if start.get("pretrained", model.pretrained) != model.pretrained:
        raise HeadraceError(
            f"Cannot resume {run}, which began with model.pretrained={str(start['pretrained']).lower()}, and goes on "
            "from its checkpoint. Restore that, or give a new run.dir."
        )
    if model.init_from and not _began_with(start, model.init_from, run):
        began = f"the file that was then at {start['init_from']}" if start.get("init_from") else "no such file"
        raise HeadraceError(
            f"Cannot start from model.init_from={redact_url(model.init_from)}, since run.dir={run} holds a run that "
            f"began with {began}. Give a new run.dir, or resume that run with model.init_from=null."
        )
    return start


def _began_with(start: Mapping[str, Any], url: str, run: RunDir) -> bool:
    """A file is known by its content, since it may move or be rewritten. A resume does not need it to be there."""
    if start.get("digest") and (digest := _digest(run, url)):
        return digest == start["digest"]
    return redact_url(url) == start.get("init_from")


def _start_of_an_older_run(run: RunDir) -> dict[str, Any]:
    """Its recipe has no start, and it took no facts from its model."""
    try:
        return {**yaml.safe_load(run.read("config.yaml") or b"")["model"], "facts": {}}
    except (yaml.YAMLError, TypeError, KeyError):
        return {"facts": {}}
