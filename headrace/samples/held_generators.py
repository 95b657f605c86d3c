"""Finds and seeds the random generators that a user's function keeps for itself.

Every worker starts with a copy of those, so unless they are seeded, all workers and ranks make the same draws.
"""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import blake2b
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from headrace.samples.global_random import seed_generators, seeded_libraries
from headrace.samples.results import detached
from headrace.transforms.fingerprint import LIBRARIES, innermost
from headrace.transforms.values import is_resource

_MOST_ITEMS, _MOST_DEPTH = 1024, 16  # a larger container is taken to be data


class _Held(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


class HeldGenerators:
    """Those of some functions, in this process. Search after their first call, in which they may make one."""

    def __init__(self) -> None:
        self.is_searched = False
        self._held: dict[int, _Held] = {}  # by a hash of the path to each, which sets their draws apart

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldGenerators, ()

    def __bool__(self) -> bool:
        return bool(self._held)

    def search(self, functions: list[Any]) -> None:
        homes = {str(getattr(innermost(own), "__module__", "")).partition(".")[0] for own in functions}
        torch = sys.modules.get("torch")
        seen: dict[int, Any] = {id(own): own for own in _global_generators()}
        queue = deque[tuple[tuple[Any, ...], Any]]([((), functions)])
        while queue:
            path, value = queue.popleft()
            if type(value) in (str, int, float, bool) or id(value) in seen:
                continue
            seen[id(value)] = value
            if held := _as_held(value, torch):
                self._held[int.from_bytes(blake2b(repr(path).encode(), digest_size=8).digest(), "big")] = held
            elif len(path) < _MOST_DEPTH:
                queue.extend(((*path, name), own) for name, own in _parts(value, homes))
        self.is_searched = True

    def seed(self, key: int) -> None:
        for salt, held in self._held.items():
            held.seed(key ^ salt)

    def run(self, function: Any, call: Callable[[Any], Any], value: Any, key: int) -> Any:
        """Returns `call(value)`, which runs `function`. The global generators must have been seeded from `key`.

        The first call is repeated if a generator was not seeded: one of these, or of a library that it imports.
        """
        if not self.is_searched:
            libraries, untouched = seeded_libraries(), detached(value)
            result, value = call(value), untouched
            self.search([function])
            if not self and seeded_libraries() == libraries:
                return result
            seed_generators(key)
        with self.restored():
            self.seed(key)
            return call(value)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Puts their states back on exit, since the caller of `pipe.batch` may draw from them too."""
        states = [(held, held.get_state()) for held in self._held.values()]
        try:
            yield
        finally:
            for held, state in states:
                held.set_state(state)


def _global_generators() -> list[Any]:
    of_torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return [vars(random)["_inst"], vars(np.random.mtrand)["_rand"], of_torch]


def _as_held(value: Any, torch: Any) -> _Held | None:
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _Held(value.getstate, value.setstate, value.seed)
    if issubclass(kind, np.random.RandomState):
        return _Held(value.get_state, value.set_state, lambda key: value.seed([key >> 32, key & 0xFFFFFFFF]))
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        set_state = partial(setattr, bits, "state")
        return _Held(lambda: bits.state, set_state, lambda key: set_state(type(bits)(key).state))
    if torch and issubclass(kind, torch.Generator):
        return _Held(value.get_state, value.set_state, value.manual_seed)
    return None


def _is_followed(module: str, homes: set[str]) -> bool:
    """Whether a module's variables count. An installed package's do only if one of the functions is from it."""
    package = module.partition(".")[0]
    if package in LIBRARIES or package in sys.stdlib_module_names:
        return False
    return package in homes or "-packages/" not in (getattr(sys.modules.get(package), "__file__", None) or "")


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for own in code.co_consts if isinstance(own, CodeType) for name in _names(own))]


def _parts(value: Any, homes: set[str]) -> Iterator[tuple[Any, Any]]:
    """What a value refers to, each under a name that is the same in every process. No code of the value's runs."""
    kind = type(value)
    if kind is FunctionType:
        yield from _of_function(value, homes)
    elif kind is MethodType or kind.__name__ == "builtin_function_or_method":
        yield from (("self", value.__self__), ("function", getattr(value, "__func__", None)))
    elif kind in (partial, staticmethod, classmethod, property):
        yield from ((name, getattr(value, name, None)) for name in ("func", "args", "keywords", "__func__", "fget"))
    elif issubclass(kind, type):
        for base in value.__mro__:
            is_followed = _is_followed(str(base.__module__), homes)
            yield from (pair for pair in vars(base).items() if is_followed or is_resource(pair[1]))
    elif not (issubclass(kind, ModuleType) or str(kind.__module__).startswith("albumentations") or is_resource(value)):
        if issubclass(kind, dict) and dict.__len__(value) <= _MOST_ITEMS:
            yield from ((key if type(key) in (str, int) else n, own) for n, (key, own) in enumerate(dict.items(value)))
        elif issubclass(kind, list | tuple) and len(value) <= _MOST_ITEMS:
            yield from enumerate(value)
        with suppress(AttributeError):  # it has only slots, or is a TypeVar of Python 3.12, which hides its variables
            yield from object.__getattribute__(value, "__dict__").items()
        yield "class", kind


def _of_function(function: FunctionType, homes: set[str]) -> Iterator[tuple[Any, Any]]:
    yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__), *vars(function).items())
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # it is not set yet
            continue
    if _is_followed(str(function.__globals__.get("__name__")), homes):
        names = _names(function.__code__)
        for name in filter(function.__globals__.__contains__, names):
            yield name, (own := function.__globals__[name])
            if type(own) is ModuleType and _is_followed(own.__name__, homes):
                yield from ((f"{name}.{key}", vars(own)[key]) for key in names if key in vars(own))
