"""Image models: a small CNN, or any of timm's."""

from typing import Any

from torch import nn

from pipelines.core.errors import HeadraceError, suggest
from train.settings import Model

SMALL_CNN = "cnn"


def small_cnn(num_classes: int, *, image_size: int, width: int = 24, dropout: float = 0.1) -> nn.Module:
    """Three convolutions for thumbnails, behind strided ones that bring larger images down to that size."""

    def block(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    stem, channels = [], 3
    while image_size > 48:
        stem += block(channels, width, stride=2)
        channels, image_size = width, image_size // 2
    return nn.Sequential(
        *stem,
        *block(channels, width),
        *block(width, 2 * width, stride=2),
        *block(2 * width, 4 * width, stride=2),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(4 * width * 9, num_classes),
    )


def check_image_model(config: Model) -> None:
    if config.name != SMALL_CNN and ":" not in config.name:  # timm takes `hf-hub:` and `local-dir:` sources
        import timm

        if not timm.is_model(config.name):
            known = [SMALL_CNN, *timm.list_models()]
            raise HeadraceError(
                f"model={config.name} is neither cnn nor a timm model. {suggest(config.name, known, limit=6)}"
            )


def image_model(config: Model, *, num_classes: int, image_size: int | list[int]) -> nn.Module:
    """Takes normalised N×3×H×W floats."""
    size = [image_size] * 2 if isinstance(image_size, int) else image_size
    try:
        if config.name == SMALL_CNN:
            if config.pretrained:
                raise HeadraceError("model=cnn has no pretrained weights. Name a timm model, such as resnet18.")
            return small_cnn(num_classes, image_size=min(size), **config.args)
        return _timm_model(config, num_classes, size)
    except (TypeError, OSError, RuntimeError) as error:
        raise HeadraceError(
            f"Cannot build model={config.name}: {error}. Check model.args and model.pretrained."
        ) from None


def _timm_model(config: Model, num_classes: int, size: list[int]) -> nn.Module:
    import timm

    args: dict[str, Any] = {"pretrained": config.pretrained, "num_classes": num_classes}
    defaults = timm.models.get_pretrained_cfg(config.name) if ":" not in config.name else None
    if defaults and defaults.fixed_input_size and list(defaults.input_size[1:]) != size:
        args["img_size"] = size[0] if size[0] == size[1] else tuple(size)
    return timm.create_model(config.name, **args | config.args)
