"""A digest of what a callable computes: its code, and the values and functions that this code uses.

It is the same in every process of one program, which a hash of a pickle is not. Three rules see to that:

- Only what the code reads counts. A function that reads `args.size` does not depend on `args.rank`.
- What the code itself writes is its *state*, such as a counter or a cache, and does not count. Nor do random
  generators, files, locks, loggers and devices.
- A library's code counts by its name, and its objects by their attributes.
"""

import copyreg
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence, MutableSet
from functools import cache, cached_property, partial
from hashlib import sha256
from itertools import filterfalse
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from headrace.imports import application
from headrace.transforms.bytecode import MUTATORS, Step, instructions, uses
from headrace.transforms.values import is_resource, stand_in
from headrace.urls import redact_url

# A transform in one of these packages is not the user's own code.
LIBRARIES = ("albumentations", "headrace", "timm", "torch", "torchvision")

_CONTAINERS = (MutableMapping, MutableSequence, MutableSet, np.ndarray)
_WHOLE = object()  # in place of a key: all of a container is state
_MOST_DEPTH = 80


def fingerprint(function: Any) -> str:
    """16 hexadecimal digits. It calls no transform, imports nothing, and takes a stated `fingerprint` at its word."""
    state: dict[tuple[int, Any], Any] = {}
    digest = _Walk(function, state).call(function)
    if state:  # a value may have been read before the code that writes it was found
        digest = _Walk(function, state).call(function)
    return sha256(digest.encode(errors="backslashreplace")).hexdigest()[:16]


def innermost(function: Any) -> Any:
    return innermost(function.func) if isinstance(function, partial) else function


def _name(code: Any) -> str:
    """Without the inner modules, between which a library may move it."""
    return f"{str(getattr(code, '__module__', 'builtins')).partition('.')[0]}.{code.__qualname__}".replace(
        "__mp_main__", "__main__"
    )


def _is_users(module: str, home: str) -> bool:
    """Whether a module's code counts. An installed package's does only if it is `home`, the transform's own."""
    package = module.partition(".")[0]
    if package in (*LIBRARIES, "numpy", "tokenizers", "transformers") or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module) or sys.modules.get(package), "__file__", None) or ""
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return package in (home, "__main__") if is_installed else not application.is_own_file(file)


class _Walk:
    """One pass over all that a callable uses. It adds to `state` the owner and key of whatever is written."""

    def __init__(self, root: Any, state: dict[tuple[int, Any], Any]) -> None:
        module = str(getattr(innermost(root), "__module__", ""))
        self._is_users = cache(partial(_is_users, home=module.partition(".")[0]))
        self._state = self._writes = state
        # Paths are taken relative to the code, which may move.
        file = getattr(sys.modules.get(module), "__file__", None) if self._is_users(module) else None
        self._folder = (file or "").rpartition("/")[0]
        self._digests: dict[tuple[Any, ...], tuple[str, Any]] = {}  # each keeps its objects, and so their ids, alive
        self._depth = 0

    def digest(self, value: Any) -> str:
        if type(value) is str:
            return repr((redact_url(value) if "://" in value else value).removeprefix(self._folder))
        if value is None or type(value) in (bool, int, float):
            return repr(value)
        return self._once(self._parts, value)

    def _once(self, parts: Callable[..., Iterable[str]], *values: Any) -> str:
        """Hashes `parts(*values)`, unless that is done or, in a cycle, under way."""
        key = (parts.__name__, *map(id, values))
        if key not in self._digests and self._depth < _MOST_DEPTH:
            self._digests[key] = "cycle", values
            self._depth += 1
            try:
                text = repr(list(parts(*values)))
            except Exception:  # a value that cannot be read, such as a tensor without data, counts by its class
                text = _name(type(values[0]))
            self._depth -= 1
            self._digests[key] = sha256(text.encode()).hexdigest(), values
        return self._digests.get(key, ["too deep"])[0]

    def _parts(self, value: Any) -> Iterable[str]:
        kind = type(value)
        if isinstance(value, FunctionType | MethodType | partial) or (callable(value) and _stated(value)):
            return [self.call(value)]
        if isinstance(value, CodeType):
            arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            return [repr(arguments), *(own.name + self.digest(own.argument) for own in instructions(value))]
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return [self._once(self._module, vars(value)) if self._is_users(value.__name__) else value.__name__]
        if isinstance(value, BuiltinMethodType):
            owner: Any = value.__self__
            is_loop = isinstance(owner, dict) and value.__name__ in ("items", "keys", "values")
            return [value.__qualname__, *(self._entries(owner, owner.items()) if is_loop else [self.digest(owner)])]
        if isinstance(value, property | cached_property):
            return [self.digest(_getter(value))]
        if is_resource(value) or (id(value), _WHOLE) in self._state:
            return []
        if (plainer := stand_in(value)) is not None:
            return [self.digest(plainer)]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self.digest, value))]
        if not self._is_users(kind.__module__):
            if isinstance(value, staticmethod | classmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
                return [self.digest(value.__wrapped__)]
            if isinstance(value, Mapping) and not isinstance(value, defaultdict):
                return self._mapping(value, value)
            if isinstance(value, tuple | MutableSequence):
                return [kind.__name__, *map(self.digest, value)]
        return self._object(value)

    def _entries(self, owner: Any, entries: Iterable[tuple[Any, Any]]) -> Iterator[str]:
        for key, value in list(entries):
            if (id(owner), key) not in self._state and not is_resource(value):
                yield f"{self.digest(key)}: {self.digest(value)}"

    def _mapping(self, owner: Any, items: Mapping[Any, Any]) -> Iterable[str]:
        """Order counts in a dict of steps or of replacements. Any other may have been filled from a set."""
        entries, values = self._entries(owner, items.items()), filterfalse(inspect.ismethod, items.values())
        return entries if any(callable(own) or isinstance(own, str) for own in values) else sorted(entries)

    def _module(self, names: dict[str, Any]) -> list[str]:
        """All that it holds. What its functions write is no state, since they may only be there to set it up."""
        writes, self._writes = self._writes, {}
        digests = sorted(self._entries(names, (pair for pair in names.items() if pair[0][:2] != "__")))
        self._writes = writes
        return digests

    def _class(self, kind: type, left_out: str | None = None) -> list[str]:
        if not self._is_users(kind.__module__):
            return [_name(kind)]
        members = [(name, own) for name, own in vars(kind).items() if name[:2] != "__" or inspect.isfunction(own)]
        counted = [pair for pair in members if pair[0] not in (left_out, "__annotate_func__")]
        bases = [self._once(self._class, base, left_out) for base in kind.__bases__]
        return [*bases, *sorted(self._entries(kind, counted))]

    def _object(self, value: Any) -> Iterator[str]:
        """Its class, and what a pickle would hold of it, less its state."""
        kind = type(value)
        self._find_state(value, ["__call__", "forward"])
        yield self._once(self._class, kind, "__init__")  # whose work shows in the attributes
        try:
            reduced: Any = copyreg.dispatch_table.get(kind, lambda own: own.__reduce_ex__(4))(value)
        except Exception:  # the user's attributes count all the same
            reduced = None, (), vars(value) if self._is_users(kind.__module__) else None
        if isinstance(reduced, str):
            yield reduced
            return
        _, arguments, attributes, items, entries = (*reduced, None, None, None)[:5]
        yield self.digest([[own for own in arguments or () if own is not kind], list(items or ())])
        yield from self._mapping(value, dict(entries or ()))
        for own in attributes if isinstance(attributes, tuple) else [attributes]:  # a dict, and one of slots
            if isinstance(own, dict):
                stored = [pair for pair in own.items() if not _getter(inspect.getattr_static(kind, str(pair[0]), None))]
                yield from sorted(self._entries(value, stored))
            elif own is not None:
                yield self.digest(own)

    def _find_state(self, value: Any, names: list[str]) -> None:
        """Notes what an object writes to itself in these methods, and in those that they call."""
        for name in names:  # which grows
            methods = [inspect.unwrap(vars(kind).get(name)) for kind in type(value).__mro__]  # type: ignore[arg-type]
            for code in (method.__code__ for method in methods if isinstance(method, FunctionType)):
                for use in uses(code):
                    if use.path and (use.variable,) == code.co_varnames[:1]:
                        if use.assignment or use.path[-1].key in MUTATORS:
                            self._follow(value, use.path, use.assignment)
                        if use.path[0].key not in names:
                            names.append(use.path[0].key)

    def call(self, function: Any, /, *given: Any, **keywords: Any) -> str:
        """The digest of calling a function with these arguments, and with others that are not known."""
        if stated := _stated(function := self._method(function)):
            return stated
        if isinstance(function, partial):
            return self.call(function.func, *function.args, *given, **function.keywords | keywords)
        if isinstance(function, MethodType):
            return self.call(function.__func__, function.__self__, *given, **keywords)
        if isinstance(function, FunctionType):
            return self._once(self._function, function, keywords or None, *given)
        return self.digest([function, given, keywords])

    def _method(self, value: Any) -> Any:
        """The user's method that a call of an object runs, or else the object."""
        method = inspect.getattr_static(type(value), "__call__", None)
        if getattr(method, "__module__", None) == "torch.nn.modules.module":
            has_hooks = value._forward_hooks or value._forward_pre_hooks or "forward" in vars(value)
            method = None if has_hooks else inspect.getattr_static(type(value), "forward")
        is_users = isinstance(method, FunctionType) and self._is_users(method.__module__)
        return MethodType(method, value) if method and is_users and not _stated(value) else value

    def _function(self, function: FunctionType, keywords: dict[str, Any] | None, *given: Any) -> Iterator[str]:
        code, keywords = function.__code__, keywords or {}
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if wrapped := vars(function).get("__wrapped__"):
            yield self.call(wrapped, *given, **keywords)
            yield self.digest(vars(function).get("registry"))  # of `singledispatch`
        if not self._is_users(function.__globals__.get("__name__", "")):
            if not wrapped:
                closed_over = [self._follow(cell, [Step("cell_contents")]) for cell in cells.values()]
                yield from (_name(function), self.digest([closed_over, given, keywords]))
            return
        bound = inspect.signature(function, follow_wrapped=False).bind_partial(*given, **keywords)
        bound.apply_defaults()
        yield self.digest(code)
        if "super" in code.co_names:
            yield self.digest(given[:1])
        owner: Any
        for variable, is_global, path, assignment, is_called in uses(code):
            if is_global and variable in ("eval", "globals"):
                yield self._once(self._module, function.__globals__)
            if is_global and not variable.startswith("__"):  # `__name__` and `__file__` differ between processes
                owner, first = function.__globals__, Step(variable, is_item=True)
            elif variable in cells:
                owner, first = cells[variable], Step("cell_contents")
            elif variable in bound.arguments and (path or not assignment):
                owner, first = bound.arguments, Step(variable, is_item=True)
            else:
                continue
            value = self._follow(owner, [first, *path], assignment)
            yield f"{variable}: {self.digest(self._method(value) if is_called else value)}"

    def _follow(self, value: Any, path: Iterable[Step], assignment: str | None = None) -> Any:
        """The value at the end of a path, or the last one that can be reached. It is None for state."""
        steps = list(path)
        for number, (key, is_item) in enumerate(steps, 1):
            if isinstance(value, ModuleType):
                if not self._is_users(value.__name__):
                    break
                value, is_item = vars(value), True
            is_entry = is_item and isinstance(value, Mapping)
            if assignment and number == len(steps):
                if assignment == "=" and not is_entry and (is_item or _is_argument(type(value), key)):
                    return None  # as in `self.size = 8` or `self.table[0] = 0`: what was given still counts
                self._writes[id(value), _WHOLE if is_item and not is_entry else key] = value
            elif not is_item and key in MUTATORS and isinstance(value, _CONTAINERS):
                self._writes[id(value), _WHOLE] = value
            is_state = (id(value), key) in self._state or (id(type(value)), key) in self._state
            if is_state or (not is_entry and (id(value), _WHOLE) in self._state):
                return None
            is_computed = is_item and (not is_entry or hasattr(type(value), "__missing__"))
            if is_computed or is_resource(value) or key == "__setitem__":
                break
            getter = None if is_item else _getter(inspect.getattr_static(type(value), key, None))
            if getter and self._is_users(str(getattr(getter, "__module__", "builtins"))):
                return MethodType(getter, value)
            try:
                value = value.get(key, ...) if is_item else getattr(value, key)
            except Exception:  # it is not set yet
                return None
        return value


def _is_argument(kind: type, name: str) -> bool:
    constructors = [own for base in kind.__mro__ if inspect.isfunction(own := vars(base).get("__init__"))]
    return any(name in inspect.signature(own).parameters for own in constructors)


def _stated(function: Any) -> str | None:
    """The text in a callable's own attribute `fingerprint`."""
    stated = inspect.getattr_static(function, "fingerprint", None) and function.fingerprint
    return stated if isinstance(stated, str) else None


def _getter(member: Any) -> Any:
    return member.fget if isinstance(member, property) else member.func if isinstance(member, cached_property) else None
