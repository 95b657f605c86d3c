"""Headrace: batches for PyTorch, straight from partitioned parquet.

    pipe = headrace.load("data.path=s3://lake/photos", "loader.batch_size=256")
    for batch in pipe.loader(device="cuda"):
        ...

docs/api.md lists the names below. Each is imported when it is first used, so `import headrace` costs next to nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headrace import fields as fields
    from headrace.config.compose import load_settings as load_settings
    from headrace.errors import BadRow as BadRow
    from headrace.errors import HeadraceError as HeadraceError
    from headrace.fields.samples import FieldSamples as FieldSamples
    from headrace.fields.samples import ImageColumn as ImageColumn
    from headrace.images.annotations import Annotations as Annotations
    from headrace.images.annotations import Points as Points
    from headrace.images.framing import Cover as Cover
    from headrace.images.framing import Letterbox as Letterbox
    from headrace.loader.loader import Loader as Loader
    from headrace.order.draws import derive as derive
    from headrace.order.draws import uniform as uniform
    from headrace.pipeline.load import load as load
    from headrace.pipeline.pipeline import Pipeline as Pipeline
    from headrace.samples.base import Context as Context
    from headrace.samples.base import Made as Made
    from headrace.samples.base import Samples as Samples
    from headrace.samples.rows import Rows as Rows
    from headrace.saved_model import load_model as load_model

_MODULE_OF = {
    "Annotations": "images.annotations",
    "BadRow": "errors",
    "Context": "samples.base",
    "Cover": "images.framing",
    "FieldSamples": "fields.samples",
    "HeadraceError": "errors",
    "ImageColumn": "fields.samples",
    "Letterbox": "images.framing",
    "Loader": "loader.loader",
    "Made": "samples.base",
    "Pipeline": "pipeline.pipeline",
    "Points": "images.annotations",
    "Rows": "samples.rows",
    "Samples": "samples.base",
    "derive": "order.draws",
    "load": "pipeline.load",
    "load_model": "saved_model",
    "load_settings": "config.compose",
    "uniform": "order.draws",
}
__all__ = [*_MODULE_OF, "fields"]


def __getattr__(name: str) -> Any:
    if name == "fields":
        return import_module("headrace.fields")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    return getattr(import_module(f"headrace.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
