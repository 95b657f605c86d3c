"""Reads from a function's bytecode what it does, and which values from outside it reads and writes.

Source text would not do: an interpreter keeps none, and a file may have been edited since it was imported.
"""

import dis
import inspect
import re
import sys
from bisect import bisect_left
from collections import Counter
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

# The methods by which a cache or a log grows.
MUTATORS = ("__setitem__", "add", "append", "appendleft", "clear", "extend", "pop", "popitem", "setdefault")

# These depend on the layout of the source, or on where a module was imported.
_IGNORED = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
_OF_LOCALS = re.compile("(?:LOAD|STORE)_FAST")
_SYNONYMS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "BINARY_OP[]": "BINARY_SUBSCR",
}


class Instruction(NamedTuple):
    name: str
    argument: Any
    start: tuple[int, int] = (0, 0)  # the line and column at which its expression starts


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
    is_called: bool = False


@lru_cache(maxsize=1024)
def instructions(code: CodeType) -> list[Instruction]:
    """The instructions and then the ranges of `try` blocks. A jump's argument counts instructions, not bytes."""
    bytecode: Any = dis.Bytecode(code)
    kept = [own for own in bytecode if own.opname not in _IGNORED]
    offsets, listed = [own.offset for own in kept], []
    for number, own in enumerate(kept):
        start, argument = _start(own), own.argval
        if own.opcode in dis.hasconst:
            argument = code.co_consts[own.arg]
        elif own.opcode in dis.hasjrel:
            argument = bisect_left(offsets, argument)
        if _OF_LOCALS.search(own.opname):
            listed += _split(own, kept[number + 1 :])
        else:
            name = _SYNONYMS.get(own.opname) or _SYNONYMS.get(own.opname + own.argrepr, own.opname)
            listed.append(Instruction(name, argument, start))
    ranges = [[bisect_left(offsets, offset) for offset in entry[:3]] for entry in bytecode.exception_entries]
    return [*listed, Instruction("TRY", ranges)]


def _start(instruction: Any) -> tuple[int, int]:
    return instruction.positions.lineno or 0, instruction.positions.col_offset or 0


def _split(instruction: Any, following: list[Any]) -> list[Instruction]:
    """The plain loads and stores of local variables that an instruction stands for. Python 3.13 joins two into one."""
    names, start = _OF_LOCALS.findall(instruction.opname), _start(instruction)
    if len(names) == 1:
        return [Instruction(names[0], instruction.argval, start)]
    second_start = (start[0], sys.maxsize) if names == ["STORE_FAST", "LOAD_FAST"] else start  # after a semicolon
    if names[1] == "LOAD_FAST":
        second_start = _start_of_path(following) or second_start
    return list(map(Instruction, names, instruction.argval, (start, second_start)))


def _start_of_path(following: list[Any]) -> tuple[int, int] | None:
    """The second of two joined loads has no position. If an attribute or item of it is used, that starts there too."""
    above = 0  # values on the stack
    for own in following:
        name = _SYNONYMS.get(own.opname + own.argrepr, own.opname)
        if (above, name) in ((0, "LOAD_ATTR"), (0, "STORE_ATTR"), (1, "BINARY_SUBSCR"), (1, "STORE_SUBSCR")):
            return _start(own)
        if (above := above + dis.stack_effect(own.opcode, own.arg, jump=False)) <= 0:
            break
    return None


@lru_cache(maxsize=1024)
def uses(code: CodeType) -> list[Use]:
    """Each use of a variable, in the code and in the functions and comprehensions that it defines.

    After `args = self.args`, a use of `args` is one of `self.args`. An assignment that is computed from the old value,
    as in `self.table = self.table.to(device)`, is left out, so that the old value counts.
    """
    listed, found, reads = instructions(code), [], list[tuple[tuple[int, int], Use]]()
    stores = Counter(own.argument for own in listed if own.name in ("STORE_FAST", "STORE_DEREF"))
    named, starred, options = inspect.getargs(code)
    rebound = {options, *(stores.keys() & {*named, starred})}  # `**options` is a copy, so writing to it leaves no state
    aliases, made_from = dict[str, Use](), dict[str, list[Use]]()
    for number, (name, argument, start) in enumerate(listed):
        if isinstance(argument, CodeType):
            found += [use for use in uses(argument) if use.is_global or use.variable in argument.co_freevars]
        if not re.fullmatch("(LOAD|STORE)_(FAST|DEREF|GLOBAL)", name):
            continue
        assigned = [use for at, use in reads if at > start]  # a right side runs first, but is written last
        use, following = Use(argument, "GLOBAL" in name), listed[number]
        if "STORE" in name and not use.is_global and argument not in code.co_freevars:
            made_from[argument] = assigned
            continue
        if "STORE" in name:
            use = use._replace(assignment="=")
        elif argument not in rebound:  # or a path may start from another value by now
            use, following = _extended(aliases.get(argument, use), listed[number:])
        reads += [(start, own) for own in (use, *made_from.get(argument, ()))]
        if following.name == "STORE_FAST" and stores[following.argument] == 1 and following.argument not in rebound:
            aliases[following.argument] = use
        elif not any(_is_replaced(old, use) for old in assigned):
            found.append(use)
    return found


def _is_replaced(old: Use, use: Use) -> bool:
    """Whether `use` assigns to what `old` reads."""
    path = tuple(takewhile(lambda step: step.key != "__setitem__", use.path))
    is_assignment = use.assignment == "=" or path != use.path
    return is_assignment and (old.variable, old.path[: len(path)]) == (use.variable, path)


def _extended(use: Use, listed: list[Instruction]) -> tuple[Use, Instruction]:
    """Adds what is done to the variable that the first instruction loads. Also gives the instruction after its path."""
    (load, *rest), path, assignment = listed, list(use.path), None
    while rest[0].name == "LOAD_ATTR" or (rest[0].name, rest[1].name) == ("LOAD_CONST", "BINARY_SUBSCR"):
        path.append(Step(rest[0].argument, is_item=rest[0].name == "LOAD_CONST"))
        del rest[: 2 if path[-1].is_item else 1]
    first, second = rest[:2]
    # What else is done to this expression, short of calling it. A store starts at the same column as its target.
    same_start = [own for own in rest[:64] if own.start == load.start and own.name not in ("KW_NAMES", "LOAD_CONST")]
    later = list(takewhile(lambda own: "CALL" not in own.name, same_start))
    stores, is_called = {own.name for own in later} & {"STORE_ATTR", "STORE_SUBSCR"}, bool(same_start) and not later
    if first.name == "STORE_ATTR":
        path, assignment = [*path, Step(first.argument)], "="
    elif stores and (first.name, second.name) == ("COPY", "LOAD_ATTR"):
        path, assignment = [*path, Step(second.argument)], "+="
    elif stores and first.name == "LOAD_CONST" and second.name in ("STORE_SUBSCR", "COPY"):
        path, assignment = [*path, Step(first.argument, is_item=True)], "+=" if second.name == "COPY" else "="
    elif stores or any(own.name == "LOAD_ATTR" and own.argument in MUTATORS for own in later):
        path.append(Step("__setitem__"))
    elif is_called and first.name == "LOAD_CONST" and path and path[-1].key in ("get", "pop", "setdefault"):
        after_key = next(own for own in rest[1:] if own.start <= first.start)
        if after_key.start == load.start:  # which is the call, so the constant is the whole key
            path[-1], is_called = Step(first.argument, is_item=True), False
    return Use(use.variable, use.is_global, tuple(path), assignment, is_called), first
