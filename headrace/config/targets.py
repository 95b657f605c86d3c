"""Builds the objects that a config names with `_target_`, and describes them for a recipe."""

import inspect
import json
import os
import pkgutil
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any

from headrace.config.numbers import as_declared
from headrace.config.section import Target
from headrace.errors import HeadraceError, suggest
from headrace.imports import application
from headrace.transforms.base import Transform
from headrace.transforms.fingerprint import LIBRARIES, fingerprint

INSTANCE = "_instance_"  # the key under which a target holds a `Transform` that was built in the user's script
_RESERVED_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", INSTANCE)
_SOURCE_DIGITS = 12


def held(own: Any) -> Target:
    """The target for an object of the user's script."""
    transform = Transform.of(own)
    return {"_target_": transform.name, INSTANCE: transform}


def live_target(function: Any) -> Target:
    """As `held`, for a function. Its fingerprint is taken here, before any call can change it."""
    target = held(function)
    _ = target[INSTANCE].fingerprint
    return target


def instance(target: Target) -> Any:
    """The object of the user's script that a target holds, or None."""
    return target[INSTANCE].function if INSTANCE in target else None


def arguments(target: Target) -> dict[str, Any]:
    """A target's keyword arguments, without `_target_` and the other reserved keys."""
    return {key: value for key, value in target.items() if key not in _RESERVED_KEYS}


def resolve(target: Target, setting: str) -> Any:
    """The class or function that a target names. Errors quote `setting`."""
    if INSTANCE in target:
        return own if inspect.isroutine(own := instance(target)) else type(own)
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


def instantiate(target: Target, setting: str, *first: Any, factory: Any = None) -> Any:
    """Builds a target, and any targets among its arguments. Errors quote `setting`.

    A class gives an instance. A function, or a class with `_partial_`, gives a `partial` with the arguments bound. If
    `first` is given, the target is always called, with those as its positional arguments. `factory` is called in
    place of what the target names.
    """
    if INSTANCE in target:
        return instance(target)
    factory = factory or resolve(target, setting)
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


def build_transform(target: Target, setting: str) -> Transform:
    return target.get(INSTANCE) or Transform(str(target.get("_target_")), instantiate(target, setting))


def _instantiate_nested(value: Any, setting: str) -> Any:
    if isinstance(value, list | tuple):
        return [_instantiate_nested(item, setting) for item in value]
    return instantiate(value, setting) if isinstance(value, dict) and "_target_" in value else value


def walk(value: Any) -> Iterator[Target]:
    """Yields every target in a config value, nested ones too."""
    if isinstance(value, dict) and "_target_" in value:
        yield value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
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
    return names - {*LIBRARIES, *application.PACKAGES, "", "__main__", "builtins"}


def _users_code(value: Any, setting: str) -> Iterator[tuple[str, Any]]:
    """The name and the class or function of each of the user's own targets."""
    for target in walk(value):
        if target["_target_"] and str(target["_target_"]).partition(".")[0] not in LIBRARIES:
            code = resolve(target, setting)
            with suppress(OSError, TypeError):  # compiled, or typed into an interpreter
                if application.is_own_file(inspect.getfile(code)):
                    continue
            yield target["_target_"], code


def code_digests(value: Any, setting: str) -> dict[str, str]:
    """A hash of the source of each of the user's own targets, by name. Snapshots and trials are named by it."""
    digests = {}
    for name, code in _users_code(value, setting):
        with suppress(OSError, TypeError):  # it has no source
            digests[name] = sha256(inspect.getsource(code).encode()).hexdigest()[:_SOURCE_DIGITS]
    return digests


def recipe_entries(setting: str, value: Any, saved: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What a recipe holds of a setting: its value as JSON, and under "the code of …" each fingerprint in it.

    To compare with a recipe that was `saved`, pass that. Version 0.1 saved an object's `repr` and a hash of its source,
    and the entries then take that form too.
    """
    saved, named = saved or {}, [{"_target_": own["_target_"]} for own in walk(value) if INSTANCE not in own]
    live = [target for target in walk(value) if isinstance(target.get(INSTANCE), Transform)]
    has_reprs = any(target.get(INSTANCE) for target in walk(saved.get(setting)))
    objects = []

    def printed(own: Any) -> Any:
        text = re.sub(r" at 0x\w+|__mp_main__\.|__main__\.", "", repr(own))
        if isinstance(own, Transform):
            return text if has_reprs else None
        if json.dumps(text) in json.dumps(saved.get(setting)):
            return text
        if isinstance(own, set | frozenset):
            return sorted(own, key=repr)
        objects.append(own)
        return f"an object of class {type(own).__name__}"

    plain = json.loads(json.dumps(value, default=printed))
    code = {name: fingerprint(own) for name, own in _users_code(named, setting)}
    if objects:
        code[f"the objects in {setting}"] = fingerprint(objects)
    for number, target in enumerate(live, 1):
        code[f"{target['_target_']} (object {number} in {setting})"] = target[INSTANCE].fingerprint
    for name, digest in code_digests([named, live], setting).items() if saved else ():
        if len(saved.get(f"the code of {name}", "")) == _SOURCE_DIGITS:
            code[name] = digest
    return {setting: plain} | {f"the code of {name}": digest for name, digest in code.items()}
