"""What all sections of the settings are built from: their base class, and the kinds of value that they hold."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveFloat,
    StrictInt,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from headrace.config.numbers import NOT_A_NUMBER, took_boolean_for_number, with_numbers


def _absolute(path: str) -> str:
    """Makes a local path absolute, since workers have another working directory. A URL loses only a final slash.

    Links are not resolved, since their names may hold partition keys.
    """
    if not path.strip():
        raise ValueError("the path is empty")
    path = path.removeprefix("file://")
    return path.rstrip("/") if "://" in path else os.path.normpath(Path(path).expanduser().absolute())


def _folder_or_name(name: str) -> str:
    """Makes a model's or tokenizer's folder absolute. Anything else is taken for a name on a hub, and kept."""
    folder = Path(name).expanduser()
    return _absolute(name) if folder.is_dir() and any(folder.glob("*.json")) else name


def is_template(text: str) -> bool:
    """Tells a Jinja template from the path of one."""
    return "{{" in text or "{%" in text


def _unwrap_compose(value: Any) -> Any:
    """Accepts an albumentations `Compose` where a list of its transforms is expected."""
    if not isinstance(value, dict) or "transforms" not in value:
        return value
    is_compose = str(value.get("_target_", ".Compose")).endswith(".Compose")
    has_no_options = set(value) <= {"_target_", "_convert_", "transforms"}
    return value["transforms"] if is_compose and has_no_options else [value]


def _with_library_numbers(target: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a user's own code are left as they are, since it may want `"2024"` as text."""
    is_library = str(target.get("_target_")).startswith(("albumentations.", "torchvision.", "timm.", "headrace."))
    return with_numbers(target) if is_library else target


def _distinct(classes: tuple[int | str, ...]) -> tuple[int | str, ...]:
    if len(set(map(str, classes))) < len(classes):
        raise ValueError("a class is listed twice")
    return classes if all(isinstance(label, int) for label in classes) else tuple(map(str, classes))


def _whole_above_one(cpus: float) -> float:
    if cpus > 1 and cpus % 1:
        raise ValueError("above 1, Ray reserves only whole CPUs")
    return cpus


Cpus = Annotated[PositiveFloat, AfterValidator(_whole_above_one)]
Location = Annotated[str, AfterValidator(_absolute)]
Locations = Location | Annotated[tuple[Location, ...], Field(min_length=1)]  # several make one table
NameOrFolder = Annotated[str, AfterValidator(_folder_or_name)]
TemplateOrFile = Annotated[str, AfterValidator(lambda text: text if is_template(text) else _absolute(text))]
Size = Annotated[int, BeforeValidator(TypeAdapter(ByteSize).validate_python)]  # bytes; accepts text like 512MiB
Names = Annotated[tuple[str, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]
Target = dict[str, Any]  # `_target_` and its arguments
# A function of the user's. Its dotted name stands for a target without arguments.
Function = Annotated[Target, BeforeValidator(lambda own: {"_target_": own} if isinstance(own, str) else own)]
Transform = Annotated[Target, AfterValidator(_with_library_numbers)]
Steps = Annotated[tuple[Transform, ...], BeforeValidator(_unwrap_compose)]  # a list of transforms
Auto = Literal["auto"]
Classes = Annotated[tuple[StrictInt | str, ...], Field(min_length=1), AfterValidator(_distinct)]


class Section(BaseModel):
    """A frozen section of the config, which refuses unknown keys. docs/configuration.md explains the settings."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)
    # These accept `auto`. They then hold the field's default, which Headrace checks against the table or replaces.
    may_be_auto: ClassVar[tuple[str, ...]] = ()
    # These are not part of `recipe`. Each changes no batch, or is recorded in another way.
    outside_recipe: ClassVar[tuple[str, ...]] = ()

    def recipe(self, key: str) -> dict[str, Any]:
        """The settings that a resume must keep, by their full names, given that of the section."""
        return {f"{key}.{name}": value for name, value in self if name not in self.outside_recipe}

    @model_validator(mode="before")
    @classmethod
    def _leave_auto_unset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if name not in cls.may_be_auto or value != "auto"}

    def is_auto(self, name: str) -> bool:
        """Whether a setting of `may_be_auto` was left to Headrace. A value that the user gave is always obeyed."""
        return name in self.may_be_auto and name not in self.model_fields_set

    def with_chosen(self, **values: Any) -> Self:
        """A copy with the values that Headrace has chosen for some `auto` settings, which stay `auto`."""
        return self.model_construct(self.model_fields_set, **dict(self) | values)

    def changed(self, values: dict[str, Any]) -> Self:
        """A copy with other values, which are given by dotted names and are not validated."""
        section = self
        for key, value in values.items():
            name, _, rest = key.partition(".")
            own = getattr(section, name).changed({rest: value}) if rest else value
            section = section.model_copy(update={name: own})
        return section

    @field_validator("*", mode="wrap")
    @classmethod
    def _boolean_is_no_number(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        validated = validate(given)
        if took_boolean_for_number(given, validated):
            raise ValueError(NOT_A_NUMBER)
        return validated
