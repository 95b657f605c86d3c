"""Gives a field its values: those that the user gave it, once they are checked, and otherwise the settings'."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from headrace.config.image_size import resized
from headrace.config.numbers import NOT_A_NUMBER, took_boolean_for_number
from headrace.config.pipeline_settings import TRANSFORM_LISTS, Data, setting_adapter
from headrace.config.shipped import defaults
from headrace.errors import HeadraceError
from headrace.fields.base import CLASSES, Field
from headrace.samples.base import Context

SomeField = TypeVar("SomeField", bound=Field)

_CHECKED_TYPES = (bool, int | None, list[int] | None)  # of plain arguments
_OF_THE_PIPELINE = ("loader.decode",)


def checked(field: SomeField, name: str) -> SomeField:
    """The field under a name. Each value that it was given is validated as the setting that it stands for would be."""
    values: dict[str, Any] = {}
    for own in dataclasses.fields(field):
        value, key, declared = getattr(field, own.name), f"fields.{name}.{own.name}", own.metadata.get("setting")
        if value is own.default:
            continue
        if declared:
            is_shared = (declared.is_shared and declared.key != CLASSES) or declared.key in _OF_THE_PIPELINE
            if is_shared or (field.packs_rows and own.name == "max_length"):
                raise HeadraceError(f"{key} cannot act, since a pipeline has one {declared.key}. Set that.")
            values[own.name] = _as_setting(declared.key, value, key)
        elif "role" in own.metadata and not (isinstance(value, str) and value):
            raise HeadraceError(f"{key}={value!r} must be the name of a column.")
        elif own.compare and own.type in _CHECKED_TYPES:
            values[own.name] = _validated(TypeAdapter(cast(Any, own.type)), value, key)
    return replace(field, name=name, given=frozenset(values.keys() & field.settings().keys()), **values)


def _as_setting(setting: str, value: Any, key: str) -> Any:
    """Transforms are checked when they are built, and a tokenizer object when it is loaded."""
    if setting == "views" and not (isinstance(value, int) or (isinstance(value, list | tuple) and len(value) > 1)):
        raise HeadraceError(f"{key} must be a number, or two or more lists of transforms.")
    are_transforms = setting in (*TRANSFORM_LISTS, "snapshot.steps") and not isinstance(value, int)
    if are_transforms or (setting == "text.tokenizer" and hasattr(value, "backend_tokenizer")):
        return value
    if setting == "text.tokenizer" and not isinstance(value, str | os.PathLike | None):
        raise HeadraceError(
            f"{key} must be a Hugging Face name, a folder or a fast tokenizer of transformers, not an object of class "
            f"{type(value).__name__}."
        )
    return _validated(setting_adapter(setting), os.fspath(value) if isinstance(value, os.PathLike) else value, key)


def _validated(adapter: TypeAdapter[Any], value: Any, key: str) -> Any:
    try:
        validated = adapter.validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise HeadraceError(f"{key}={value!r:.60}: {reason}.") from None
    if took_boolean_for_number(value, validated):
        raise HeadraceError(f"{key}: {NOT_A_NUMBER}.")
    return validated


def configured(field: SomeField, context: Context, *, has_main_classes: bool = True) -> SomeField:
    """The field, with the settings and columns in place of each value that it was not given."""
    settings, values, auto = context.settings, dict[str, Any](), set()
    for attribute, declared in field.settings().items():
        if getattr(field, attribute) is ...:
            section_name, _, name = declared.key.rpartition(".")
            section = attrgetter(section_name)(settings) if section_name else settings
            values[attribute] = getattr(section, name) if has_main_classes or declared.key != CLASSES else None
            if section.is_auto(name):
                auto.add(attribute)
    if "image_size" in field.given:
        size = vars(field)["image_size"]
        values |= {own: resized(values[own], settings.image_size, size) for own in TRANSFORM_LISTS if own in values}
    values |= {"is_validation": context.training is not None, "data_prefix": settings.data.setting("")}
    values["own_words"] = own_words(field, settings.data, has_main_classes=has_main_classes)
    return replace(field.with_columns(settings.data.columns), auto=frozenset(auto), **values)


def own_words(field: Field, data: Data, *, has_main_classes: bool) -> dict[str, str]:
    """What the user writes for this field, by the setting that a built-in task's message would name."""
    prefix, words = f"fields.{field.name}.", {}
    for attribute, declared in field.settings().items():
        if attribute in field.given or (declared.key == CLASSES and not has_main_classes):
            words[declared.key] = prefix + attribute
    if field.is_added:
        words |= {f"task.samples.{argument}": prefix + argument for argument in field.arguments()}
        for role, setting in column_settings(field, data).items():
            words |= dict.fromkeys([f"data.columns.{role}", data.setting(f"columns.{role}")], setting)
    return words


def column_settings(field: Field, data: Data) -> dict[str, str]:
    """The setting that names each column of one of `fields`, by role."""
    roles = field.roles(optional=False) | field.roles(optional=True)
    return {
        role: data.setting(f"columns.{role}") if is_written(role, data.columns) else f"fields.{field.name}.{attribute}"
        for attribute, role in roles.items()
    }


def is_written(role: str, columns: Mapping[str, str]) -> bool:
    """Whether `data.columns` has the user's choice for a role."""
    return columns.get(role) not in (None, defaults()["data"]["columns"].get(role))
