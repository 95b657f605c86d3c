"""Turns overrides, as people type them, into what Hydra's grammar accepts."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from headrace.config.pipeline_settings import PLANNABLE
from headrace.errors import HeadraceError

# The values of these settings are always text, even if they look like numbers or hold signs of Hydra's grammar.
_TEXT_SETTINGS = re.compile(
    r"data\.(sources\.[^.]+\.)?(path|val_path|filter|val_filter|val_key|image_root|columns\..+)"
    r"|(cache|snapshot|run)\.dir|ray\.address"
    r"|describe\.picture|pack\.(source|out|images|masks|delimiter)|predict\.out"
    r"|model\.init_from|text\.tokenizer|sampling\.weight|buckets\.by"
    r"|(storage\.options|logging\.wandb_args)\.(.+[._])?(key|secret|token|password)"
)
_TABLE_SETTINGS = re.compile(r"data\.(sources\.[^.]+\.)?(path|val_path)")  # these may also list paths
_LIST_ITEM = re.compile(r"""'[^']*'|"[^"]*"|[^,\s][^,]*""")
# These sections accept keys that no config lists, without a leading plus.
_OPEN_SECTIONS = re.compile(
    r"(storage\.options|model\.args|pack\.types|logging\.wandb_args)(\..+)?|(optimizer|schedule|task\.samples|task\.objective)\..+"
    r"|fields(\..+)?|(prepare|map|val_map|collate)\..+"
    r"|data\.sources(\..+)?|data\.columns\.(text_pair|prompt|response|messages|mask)"
)
# Hydra takes milliseconds over an override, and a mixture may have thousands. So those of one source pass it by.
_OF_ONE_SOURCE = re.compile(r"\+{0,2}(data\.sources\.[A-Za-z_][\w-]*(?:\.[a-z_]+)+)=(.*)", re.ASCII | re.DOTALL)
_OF_ALL_SOURCES = re.compile(r"~data\b|\+{0,2}data(\.sources\b|=\s*\{)")
_PLAIN_TEXT, _PLAIN_NUMBER = re.compile(r"[\w/.][\w/.:*=-]*"), re.compile(r"(0|[1-9][0-9]*)(\.[0-9]+)?")
# A list or dict typed for one of these replaces what its config group gave.
_REPLACED_WHOLE = ("augment", "optimizer", "schedule")
# The config groups, each with the end of the message for someone who gives it true, false or the like.
_GROUPS = dict.fromkeys(["data", "task", "model", "optimizer", "schedule", "experiment"], "")
_GROUPS |= {"shuffle": "; did you mean shuffle.enabled?", "augment": ", such as augment=none"}


def parse(key: str, value: str) -> Any:
    """Hydra's parse of `key=value`, or None if its grammar refuses that."""
    try:
        return OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        return None


def _quoted(key: str, value: str) -> str:
    """The value, in quotes if Hydra would otherwise refuse it, take it for a sweep, or not keep it as text."""
    parsed = parse("key", value)
    if value == "null" or (parsed and isinstance(parsed._value, QuotedString)):
        return value
    is_text = _TEXT_SETTINGS.fullmatch(key)
    if not is_text and value[:1] in ("[", "{") and not parsed:
        raise HeadraceError(f"Cannot read the value of {key}. Close its brackets, and quote text with signs in it.")
    is_plain = parsed and not parsed.is_sweep_override() and not is_text
    return value if is_plain else QuotedString(value, Quote.single).with_quotes()


def _as_hydra_reads(name: str, value: str) -> str:
    if _TABLE_SETTINGS.fullmatch(name) and value.startswith("[") and value.endswith("]"):
        return f"[{','.join(_quoted(name, path.strip()) for path in _LIST_ITEM.findall(value[1:-1]))}]"
    return _quoted(name, value)


def without_sources(typed: Sequence[str]) -> tuple[list[str], list[tuple[str, Any]]]:
    """Takes out the settings of single sources that no later override can undo. Returns the rest, and those, parsed."""
    rest, of_sources, may_be_undone = [], [], False
    for override in reversed(typed):
        if not may_be_undone and (match := _OF_ONE_SOURCE.fullmatch(override)):
            of_sources.append((match[1], _value_of(*match.groups())))
        else:
            may_be_undone = may_be_undone or bool(_OF_ALL_SOURCES.match(override))
            rest.append(override)
    return rest[::-1], of_sources[::-1]


def _value_of(name: str, value: str) -> Any:
    if _TEXT_SETTINGS.fullmatch(name):
        if _PLAIN_TEXT.fullmatch(value) and value != "null":
            return value
    elif _PLAIN_NUMBER.fullmatch(value):
        return json.loads(value)
    return OverridesParser.create().parse_override(f"{name}={_as_hydra_reads(name, value)}").value()


def assigned_dicts(typed: Iterable[str]) -> Iterator[tuple[str, dict[Any, Any] | None]]:
    """The key of each override, with its value if that is a dict."""
    for key, _, value in (override.partition("=") for override in typed):
        parsed = value.startswith("{") and parse("key", value)
        yield key.lstrip("+~"), parsed.value() if parsed and not parsed.is_sweep_override() else None


def translate(typed: Iterable[str], *, models: Iterable[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns the overrides for Hydra, and the values to set afterwards, whose keys Hydra would take for groups.

    `models` are the names that have a config file. For any other, `model=NAME` becomes `model.name=NAME`.
    """
    for_hydra, afterwards = [], {}
    for override in typed:
        key, equals, value = override.partition("=")
        if override.startswith("~"):
            for_hydra.append(override)
            continue
        if not equals or not parse(key, "0"):
            raise HeadraceError(
                f"`{key}` is not an override. Write key=value, such as data.path=photos, "
                "and quote a value that has spaces."
            )
        name = key.lstrip("+")
        value = _as_hydra_reads(name, value)
        if name in _GROUPS and value.lower() in ("true", "false", "null", "off"):
            raise HeadraceError(f"{name}={value}: {name} is chosen by the name of a config{_GROUPS[name]}.")
        if name in _REPLACED_WHOLE and value[:1] in ("[", "{"):
            afterwards[name] = parse(name, value).value()
        elif name == "model" and value not in models and value[:1] != "{":
            for_hydra.append(f"model.name={value}")
        elif name in ("data", "shuffle", "experiment", "model"):  # groups with no default, which people add with a plus
            for_hydra.append(f"{name}={value}")
        elif _OPEN_SECTIONS.fullmatch(name) or name in PLANNABLE:  # a plan may have other steps than the config's
            for_hydra.append(f"++{name}={value}")
        else:
            for_hydra.append(f"{key}={value}")
    return for_hydra, afterwards
