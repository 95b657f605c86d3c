"""The user's functions of single samples, and what their errors mean."""

import traceback
from dataclasses import dataclass

from headrace.errors import BadRow
from headrace.imports import application
from headrace.transforms.base import Transform

FAILURES = (Exception, SystemExit)  # of a user's function; in a worker, `sys.exit` would pass for a crash

# What decoders raise for a damaged cell. They are known by name, so that none need be imported.
_DECODING_ERRORS = {
    *("PIL.UnidentifiedImageError", "PIL.Image.DecompressionBombError", "av.error.InvalidDataError"),
    *("av.error.EOFError", "soundfile.LibsndfileError", "wave.Error", "json.decoder.JSONDecodeError"),
    "builtins.UnicodeDecodeError",
}
# The decoders that raise plain errors, by the start of their modules' names.
_DECODERS = {
    "PIL.": (OSError, SyntaxError, EOFError),
    "torchvision.io.": (RuntimeError,),
    "torchcodec.": (RuntimeError, ValueError),
    "wave.": (EOFError,),
}


@dataclass(frozen=True, kw_only=True)
class SampleFunctions:
    """Functions that each sample passes through, and one that makes a batch of the results."""

    steps: tuple[Transform, ...]
    collate: Transform | None  # None collates as Torch does
    setting: str = "map"  # these two name them in errors
    collate_setting: str = "collate"
    # True for those of `task.samples`, which take NumPy's scalars and make NumPy arrays.
    in_numpy: bool = False


def why_bad(error: BaseException) -> str | None:
    """The reason why a row is bad, if this error of the user's function says that it is, and otherwise None."""
    if isinstance(error, BadRow):
        return str(error)
    classes = {f"{kind.__module__}.{kind.__qualname__}" for kind in type(error).__mro__}
    modules = [f"{frame.f_globals.get('__name__')}." for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_of_a_decoder = any(
        isinstance(error, kinds) and module.startswith(decoder)
        for decoder, kinds in _DECODERS.items()
        for module in modules
    )
    is_of_the_system = getattr(error, "errno", None) is not None  # such as a full disk, which is no fault of the row
    if classes & _DECODING_ERRORS or (is_of_a_decoder and not is_of_the_system):
        return f"a cell of it cannot be decoded ({described(error)})"
    return None


def described(error: BaseException) -> str:
    """An error of the user's function, with the last line of the user's own that it passed through."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not application.is_own_file(frame.filename)
    ]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f", at line {own[-1].lineno} of {own[-1].filename}" if own else ""
    return f"{type(error).__name__}: {str(error).rstrip('.')}".removesuffix(": ") + where
