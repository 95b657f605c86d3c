"""Finds the normalisation with which a published image model was trained."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from headrace.config.extras import optional
from headrace.config.training_settings import Model
from headrace.errors import HeadraceError, first_line
from headrace.images.normalize import Normalize
from train.models.vision import timm_name

log = logging.getLogger("headrace")

_WAY_OUT = "end augment with the Normalize that the model was trained with"


def published_normalisation(config: Model) -> Normalize | None:
    """The mean and std that the pretrained `model.name` takes, or None if it does not say."""
    import timm
    from torchvision import models

    name = timm_name(config.name)
    try:
        if name is None:
            return _of_image_processor(config.name)
        if ":" in name or timm.is_model(name):
            return _of_timm(name, config.args)
    except (OSError, ValueError, RuntimeError) as error:
        raise HeadraceError(
            f"Cannot find the normalisation of model={config.name}: {first_line(error)} Check the name, or {_WAY_OUT}."
        ) from None
    if name in models.list_models():  # a detector or segmenter. Each default backbone was trained with ImageNet's
        return Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    return None


def _of_timm(name: str, args: dict[str, Any]) -> Normalize:
    from timm import models
    from timm.models import _hub

    source, name = models.parse_model_name(name)
    if source:
        load = _hub.load_model_config_from_hf if source == "hf-hub" else _hub.load_model_config_from_path
        chosen, name, _ = load(name)
    else:
        name, tag = models.split_model_name_tag(name)
        chosen = args.get("pretrained_cfg") or tag
    published = models.resolve_pretrained_cfg(name, chosen, args.get("pretrained_cfg_overlay"))
    return Normalize(*(tuple(np.broadcast_to(values, 3).tolist()) for values in (published.mean, published.std)))


def _of_image_processor(name: str) -> Normalize | None:
    """Measures what the processor makes of plain colours. Its settings alone do not tell, as each kind has its own."""
    transformers = optional("transformers", f"model={name}")
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        if not Path(name).is_dir() or any(Path(name).glob("*processor_config.json")):
            raise
        log.info(f"model={name} has no preprocessor_config.json, so its images are normalised as augment says.")
        return None

    def processed(colour: str) -> np.ndarray:
        (pixels,) = np.asarray(processor(Image.new("RGB", (256, 256), colour), return_tensors="pt")["pixel_values"])
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].astype(float)

    black, white, red = map(processed, ("black", "white", "red"))
    if (red - black).argmax() != 0:
        raise HeadraceError(
            f"model={name} takes BGR images. Reverse the channels in augment and val_augment, and {_WAY_OUT}."
        )
    std = 1 / (white - black)
    # The processor works in float32, whose last digit is noise.
    return Normalize(*(tuple(float(f"{value:.6g}") + 0.0 for value in values) for values in (-black * std, std)))
