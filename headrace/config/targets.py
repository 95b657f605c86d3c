"""Builds the objects that a config names with `_target_`."""

import inspect
import json
import os
import pkgutil
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any

from headrace.config.numbers import as_declared
from headrace.config.section import Target
from headrace.errors import HeadraceError, suggest
from headrace.imports import application

INSTANCE = "_instance_"  # the key under which a target holds an object that was built in the user's script
_RESERVED_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", INSTANCE)
# Targets in these packages are not the user's own code.
_LIBRARIES = ("albumentations", "headrace", "torch", "torchvision", "timm")


def arguments(target: Target) -> dict[str, Any]:
    """A target's keyword arguments, without `_target_` and the other reserved keys."""
    return {key: value for key, value in target.items() if key not in _RESERVED_KEYS}


def resolve(target: Target, setting: str) -> Any:
    """The class or function that a target names. Errors quote `setting`."""
    if INSTANCE in target:
        return target[INSTANCE] if inspect.isroutine(target[INSTANCE]) else type(target[INSTANCE])
    name = target.get("_target_")
    if not isinstance(name, str):
        raise HeadraceError(f"{setting}: {target} needs a `_target_`, the dotted name of a class or function.")
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # it asks the network for a newer version on import
    try:
        return pkgutil.resolve_name(name)
    except AttributeError as error:
        known = [word for word in dir(error.obj) if not word.startswith("_")]
        raise HeadraceError(f"{setting}: there is no {name}. {suggest(error.name or '', known, limit=8)}") from None
    except (ImportError, ValueError) as error:
        raise HeadraceError(
            f"{setting}: cannot import {name} ({error}). Install it, or put your module in the working "
            "directory or in --config-dir."
        ) from None


def check_arguments(target: Target, setting: str) -> None:
    """Raises unless the target exists and accepts its arguments. It is not built."""
    try:
        inspect.signature(resolve(target, setting)).bind_partial(**arguments(target))
    except TypeError as error:
        raise HeadraceError(f"{setting}: cannot build {target['_target_']}: {error}") from None


def instantiate(target: Target, setting: str, *first: Any) -> Any:
    """Builds a target, and any targets among its arguments. Errors quote `setting`.

    A class gives an instance. A function, or a class with `_partial_`, gives a `partial` with the arguments bound. If
    `first` is given, the target is always called, with those as its positional arguments.
    """
    if INSTANCE in target:
        return target[INSTANCE]
    factory = resolve(target, setting)
    kwargs = {key: _instantiate_nested(value, setting) for key, value in arguments(target).items()}
    try:
        kwargs = as_declared(factory, kwargs)
        if first or (inspect.isclass(factory) and not target.get("_partial_")):
            return factory(*first, **kwargs)
        inspect.signature(factory).bind_partial(**kwargs)
        return partial(factory, **kwargs)
    except (TypeError, ValueError, Warning) as error:
        reason = " ".join(line.strip() for line in str(error).splitlines() if "errors.pydantic.dev" not in line)
        raise HeadraceError(f"{setting}: cannot build {target['_target_']}: {reason}") from None


def _instantiate_nested(value: Any, setting: str) -> Any:
    if isinstance(value, list | tuple):
        return [_instantiate_nested(item, setting) for item in value]
    return instantiate(value, setting) if isinstance(value, dict) and "_target_" in value else value


def walk(value: Any) -> Iterator[Target]:
    """Yields every target in a config value, nested ones too."""
    if isinstance(value, dict) and "_target_" in value:
        yield value
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from walk(item)


def as_plain(value: Any) -> Any:
    """A config value as JSON would hold it, or None if it holds an object of the user's script."""
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        return None


def user_modules(value: Any) -> set[str]:
    """The top-level modules of the user's own targets."""
    names = {re.split("[.:]", str(target["_target_"] or ""))[0] for target in walk(value)}
    return names - {*_LIBRARIES, *application.PACKAGES, "", "__main__", "builtins"}


def code_digests(value: Any, setting: str) -> dict[str, str]:
    """A hash of the source of each of the user's own targets, by name. The code that they call is not hashed."""
    digests = {}
    for target in walk(value):
        if str(target["_target_"]).partition(".")[0] not in _LIBRARIES:
            code = resolve(target, setting)
            with suppress(OSError, TypeError):  # compiled, or typed into an interpreter
                if not application.is_own_file(inspect.getfile(code)):
                    digests[target["_target_"]] = sha256(inspect.getsource(code).encode()).hexdigest()[:12]
    return digests
