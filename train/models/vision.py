"""Image models: a small CNN, any of timm's, or any of Hugging Face's."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from headrace.config.extras import require
from headrace.config.training_settings import Model
from headrace.errors import HeadraceError, suggest
from train.models.heads import match_published_head
from train.models.hub import from_hub
from train.models.sizes import as_built

SMALL_CNN = "cnn"


def image_sides(facts: Mapping[str, Any]) -> list[int]:
    """The height and width of the task's images."""
    return np.broadcast_to(facts["image_size"], 2).tolist()


def conv_block(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def small_cnn(num_classes: int, *, image_size: int, width: int = 24, dropout: float = 0.1) -> nn.Module:
    """Builds a three-layer CNN for thumbnails. Larger images first pass strided convolutions that shrink them."""
    stem, channels = [], 3
    while image_size > 48:
        stem += conv_block(channels, width, stride=2)
        channels, image_size = width, image_size // 2
    return nn.Sequential(
        *stem,
        *conv_block(channels, width),
        *conv_block(width, 2 * width, stride=2),
        *conv_block(2 * width, 4 * width, stride=2),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(4 * width * 9, num_classes) if num_classes else nn.Identity(),
    )


def timm_name(name: str) -> str | None:
    """Returns the name without any `timm/` prefix, or None if it is a Hugging Face name or folder.

    A name with a colon is timm's, which has its own `hf-hub:` and `local-dir:` prefixes.
    """
    name = name.removeprefix("timm/")
    return name if "/" not in name or ":" in name else None


def timm_architecture(name: str) -> str | None:
    """The architecture of a model in timm's registry, whatever weights its tag names. None for any other model."""
    name = timm_name(name) or ""
    if name in ("", SMALL_CNN, "transformer") or ":" in name:
        return None
    import timm

    name = timm.models.get_deprecated_models().get(name) or name
    return name.partition(".")[0] if timm.is_model(name) else None


def check_image_model(config: Model) -> None:
    """Raises if the model is unknown, needs a package that is missing, or cannot be pretrained as asked."""
    name = timm_name(config.name)
    if name is None:
        require("transformers", f"model={config.name}")
    elif name == SMALL_CNN:
        if config.pretrained and config.text == "transformer":
            raise HeadraceError("model=cnn has no pretrained weights. Name a timm model, such as resnet18.")
    elif ":" not in name:
        import timm

        if not timm.is_model(name):
            hint = suggest(name, [SMALL_CNN, *timm.list_models()], limit=6)
            raise HeadraceError(f"model={name} is neither cnn nor a timm model. {hint}")


def image_model(config: Model, facts: Mapping[str, Any], num_classes: int) -> nn.Module:
    """Builds a model of normalised N×3×H×W floats, with so many outputs. With 0 it gives features."""
    name = timm_name(config.name)
    if name == SMALL_CNN:
        return small_cnn(num_classes, image_size=min(image_sides(as_built(facts))), **config.args)
    head_facts = facts if num_classes == len(facts["classes"]) else {**facts, "classes": []}
    if name is None:
        kind, options = "AutoModelForImageClassification", {"num_labels": num_classes} | config.args
        return from_hub(kind, config.name, head_facts, pretrained=config.pretrained, **options)
    model = timm_model(name, config, facts, num_classes=num_classes)
    if num_classes and config.args.get("pretrained", config.pretrained):
        published = _timm_classes(model.pretrained_cfg, facts["classes"])
        named = np.atleast_1d(model.pretrained_cfg.get("classifier") or []).tolist()
        layers = [layer for layer in named if f"{layer}.weight" in model.state_dict()]
        load_published = partial(timm_model, name, config, facts, num_classes=len(published))
        match_published_head(model, layers, published, head_facts, load_published)
    return model


def _timm_classes(published: dict[str, Any], classes: list[Any]) -> list[Any]:
    """A published model's classes. ImageNet's are WordNet ids if the task's `classes` are, and otherwise words."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if isinstance(names := published.get("label_names"), list):
        return names
    if not (subset := infer_imagenet_subset(published)):
        return list(range(published.get("num_classes") or 0))
    imagenet: Any = ImageNetInfo(subset)
    return imagenet.label_names() if set(classes) & set(imagenet.label_names()) else imagenet.label_descriptions()


def timm_model(name: str, config: Model, facts: Mapping[str, Any], **args: Any) -> Any:
    """Builds it for the run's first image size. A transformer resamples its positions for any later one, if it can."""
    import timm

    size = image_sides(as_built(facts))
    args["pretrained"] = config.pretrained
    defaults = timm.models.get_pretrained_cfg(name) if ":" not in name else None
    if defaults and defaults.fixed_input_size and list(defaults.input_size[1:]) != size:
        args["img_size"] = size[0] if size[0] == size[1] else tuple(size)
    if defaults and defaults.fixed_input_size and (size != image_sides(facts) or facts.get("has_several_sizes")):
        resampling: dict[str, Any] = {"dynamic_img_size": True}
        with suppress(TypeError):  # the architecture has no such argument
            return timm.create_model(name, **args | resampling | config.args)
    return timm.create_model(name, **args | config.args)
