"""Reads from a function's bytecode what it does, and which values from outside it reads and writes.

Source text would not do: an interpreter keeps none, and a file may have been edited since it was imported.
"""

import dis
import re
from bisect import bisect_left
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

# The methods by which a cache or a log grows.
MUTATORS = ("__setitem__", "add", "append", "appendleft", "clear", "extend", "pop", "popitem", "setdefault", "update")

# These depend on the layout of the source, or on where a module was imported.
_IGNORED = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
_SYNONYMS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "BINARY_OP[]": "BINARY_SUBSCR",
}


class Instruction(NamedTuple):
    name: str
    argument: Any
    start: tuple[int | None, int | None] = (None, None)  # the line and column at which its expression starts


class Step(NamedTuple):
    """An attribute, or an item under a constant key."""

    key: Any
    is_item: bool = False


class Use(NamedTuple):
    """A variable, and the steps that the code takes from it, as in `args.sizes["train"]`."""

    variable: str
    is_global: bool
    path: tuple[Step, ...] = ()
    assignment: str | None = None  # "=", or "+=" for any augmented one


@lru_cache(maxsize=1024)
def instructions(code: CodeType) -> list[Instruction]:
    """The instructions and then the ranges of `try` blocks. A jump's argument counts instructions, not bytes."""
    bytecode: Any = dis.Bytecode(code)
    kept = [own for own in bytecode if own.opname not in _IGNORED]
    offsets, listed = [own.offset for own in kept], []
    for own in kept:
        start, argument = (own.positions.lineno, own.positions.col_offset), own.argval
        if own.opcode in dis.hasconst:
            argument = code.co_consts[own.arg]
        elif own.opcode in dis.hasjrel:
            argument = bisect_left(offsets, argument)
        if names := re.findall("(?:LOAD|STORE)_FAST", own.opname):  # Python 3.13 joins two of these into one
            variables = argument if isinstance(argument, tuple) else [argument]
            listed += [Instruction(*pair, start) for pair in zip(names, variables, strict=False)]
        else:
            name = _SYNONYMS.get(own.opname) or _SYNONYMS.get(own.opname + own.argrepr, own.opname)
            listed.append(Instruction(name, argument, start))
    ranges = [[bisect_left(offsets, offset) for offset in entry[:3]] for entry in bytecode.exception_entries]
    return [*listed, Instruction("TRY", ranges)]


@lru_cache(maxsize=1024)
def uses(code: CodeType) -> list[Use]:
    """Each use of a variable, in the code and in the functions and comprehensions that it defines."""
    listed, found = instructions(code), []
    rebound = {own.argument for own in listed if own.name in ("STORE_FAST", "STORE_DEREF")} - set(code.co_freevars)
    for number, (name, argument, _) in enumerate(listed):
        if name in ("LOAD_DEREF", "LOAD_FAST") and argument in rebound:  # a path may start from another value by now
            found.append(Use(argument, is_global=False))
        elif name in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"):
            found.append(Use(argument, name == "LOAD_GLOBAL", *_path(listed, number)))
        elif name == "STORE_GLOBAL" or (name == "STORE_DEREF" and argument in code.co_freevars):
            found.append(Use(argument, name == "STORE_GLOBAL", assignment="="))
        elif isinstance(argument, CodeType):
            found += [use for use in uses(argument) if use.is_global or use.variable in argument.co_freevars]
    return found


def _path(listed: list[Instruction], load: int) -> tuple[tuple[Step, ...], str | None]:
    """The steps from the variable that instruction number `load` loads, and any assignment to the last."""
    path, end = list[Step](), load + 1
    while True:
        first, second = listed[end], listed[min(end + 1, len(listed) - 1)]
        if first.name == "LOAD_ATTR":
            path, end = [*path, Step(first.argument)], end + 1
        elif (first.name, second.name) == ("LOAD_CONST", "BINARY_SUBSCR"):
            path, end = [*path, Step(first.argument, is_item=True)], end + 2
        else:
            break
    # What else is done to this expression, short of calling it. A store starts at the same column as its target.
    same_start = (own for own in listed[end : end + 64] if own.start == listed[load].start and own.start[1] is not None)
    later = list(takewhile(lambda own: "CALL" not in own.name, same_start))
    stores = {own.name for own in later} & {"STORE_ATTR", "STORE_SUBSCR"}
    if first.name == "STORE_ATTR":
        return (*path, Step(first.argument)), "="
    if stores and (first.name, second.name) == ("COPY", "LOAD_ATTR"):
        return (*path, Step(second.argument)), "+="
    if stores and first.name == "LOAD_CONST" and second.name in ("STORE_SUBSCR", "COPY"):
        return (*path, Step(first.argument, is_item=True)), "+=" if second.name == "COPY" else "="
    if stores or any(own.name == "LOAD_ATTR" and own.argument in MUTATORS for own in later):
        path.append(Step("__setitem__"))
    return tuple(path), None
