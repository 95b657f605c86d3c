"""What a fingerprint takes from those objects of other libraries whose pickle would hold too much or too little."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Any

import numpy as np

# The classes whose objects belong to one process, by the start of their dotted names.
_RESOURCES = (
    *("random.", "numpy.random.", "torch._C.Generator", "torch.device", "os._Environ", "logging.", "loguru.", "tqdm."),
    *("threading.", "multiprocessing.", "concurrent.", "queue.", "botocore.", "fsspec.", "requests.", "ray."),
)
_TOKENIZER_PARTS = ("model", "normalizer", "pre_tokenizer", "post_processor")
_TOKENIZER_SETTINGS = (
    *("added_tokens_decoder", "special_tokens_map", "split_special_tokens", "chat_template"),
    *("model_max_length", "model_input_names", "padding_side", "truncation_side"),
)
_MOST_MAPPED_BYTES = 2**26  # a larger array on disk is sampled


def is_resource(value: Any) -> bool:
    is_stream = isinstance(value, Iterator) and stand_in(value) is None
    return is_stream or any(name.startswith(_RESOURCES) for name in _classes(value))


def stand_in(value: Any) -> Any:
    """The plainer values that count in this one's place, or None if it needs none."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return next((_STAND_INS[name](value) for name in _classes(value) if name in _STAND_INS), None)


def _classes(value: Any) -> list[str]:
    """By name, so that no library need be imported."""
    return [f"{kind.__module__}.{kind.__qualname__}" for kind in type(value).__mro__]


def _array(array: np.ndarray) -> Any:
    if array.dtype.hasobject:
        return [array.tolist()]
    is_sampled = isinstance(array, np.memmap) and array.nbytes > _MOST_MAPPED_BYTES
    values = array.flat[:: array.size // 1024 + 1] if is_sampled else np.ascontiguousarray(array).reshape(-1)
    return f"{array.dtype}{array.shape}", sha256(values.view(np.uint8).data).hexdigest(), getattr(array, "mask", None)


def _tensor(tensor: Any) -> Any:
    as_bytes = tensor.detach().to_dense().cpu().contiguous().view(-1).view(sys.modules["torch"].uint8)
    return f"{tensor.dtype}{tensor.shape}", _array(as_bytes.numpy())


def _torchscript(model: Any) -> Any:
    compiled = [own.code_with_constants for own in model.modules() if hasattr(own, "code")]
    return model.state_dict(), model.training, [(code, constants.const_mapping) for code, constants in compiled]


def _tokenizer(tokenizer: Any) -> Any:
    """Leaves out its folder, and the padding and truncation of its last call."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        parts = [getattr(backend, name) for name in _TOKENIZER_PARTS]
    else:
        options = {name: value for name, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
        parts = [type(tokenizer), tokenizer.get_vocab(), options | {"is_local": None, "local_files_only": None}]
    return parts, [getattr(tokenizer, name, None) for name in _TOKENIZER_SETTINGS]


_STAND_INS: dict[str, Callable[[Any], Any]] = {
    "builtins.bytes": lambda data: sha256(data).hexdigest(),
    "enum.Enum": lambda member: (member.name, member.value),
    "itertools.repeat": gc.get_referents,  # `next` might use it up
    "numpy.ndarray": _array,
    "torch.Tensor": _tensor,
    "torch.jit._script.ScriptModule": _torchscript,
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase": _tokenizer,
    "albumentations.core.utils.DataProcessor": lambda own: own.params,  # the rest is the labels that it last saw
}
