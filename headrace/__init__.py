"""Headrace: batches for PyTorch, straight from partitioned parquet.

    pipe = headrace.load("data.path=s3://lake/photos", "loader.batch_size=256")
    for batch in pipe.loader(device="cuda"):
        ...

docs/api.md lists the names below. Each is imported when it is first used, so `import headrace` costs next to nothing.
"""

import ast
from importlib import import_module
from pathlib import Path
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

# The imports above are the only list of the public names: type checkers read it, and so does this.
_MODULE_OF = {
    node.names[0].name: str(node.module)
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.names[0].asname
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name == "fields":
        return import_module("headrace.fields")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
