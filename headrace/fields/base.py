"""What a field is, and how it declares the settings and columns that it takes."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from headrace.samples.base import Maker, SplitTable
from headrace.samples.rows import Rows

# Decorates a method whose value follows from an open field's attributes, such as its `cost`. It may stand in for a
# plain attribute of `Maker`, which the type checker would not allow a property.
derived: Any = cached_property

CLASSES = "data.classes"


class Setting(NamedTuple):
    """How an attribute of a field stands to the setting that gives its value."""

    key: str
    is_shared: bool = False  # the pipeline owns the setting and records it, and the field only reads it
    matters_if: str = ""  # it is in the recipe only while the attribute of this name is truthy
    needs_validation: bool = False  # it has no effect without validation rows
    refusal: str = ""  # why it is an error, and not a warning, to set it for a `{task}` that has no use for it


class Measure(NamedTuple):
    """Something that a field can tell of rows without decoding them, by which they may be put in buckets."""

    of_rows: Callable[[Rows], np.ndarray]  # whole numbers below 2**31, whatever sizes the settings ask for
    per_unit: float = 1  # how many of those make 1 in `buckets.edges`
    is_padded: bool = False  # whether a batch is padded to its largest. The field's `lengths` then say to what


def setting(key: str, **options: Any) -> Any:
    """Declares an attribute that takes the setting `key`, unless the field is given a value. See `Setting`."""
    return dataclasses.field(default=..., metadata={"setting": Setting(key, **options)})


def column_of(role: str | None, *, optional: bool = False) -> Any:
    """Declares an attribute that names a column: by default `data.columns.ROLE`, or else the role's own name.

    The role None is the field's name, and `Field.own` applies to any other. An optional column is read only if it is
    named.
    """
    return dataclasses.field(default=None, metadata={"role": role, "optional": optional})


def found(default: Any = None) -> Any:
    """Declares an attribute that is filled in when the field is opened. It is not in the recipe."""
    return dataclasses.field(default=default, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Field(Maker):
    """Decodes, measures, pads and collates one column. A subclass is a frozen dataclass that overrides `make`.

    A field starts as a description. For each split, Headrace fills in its settings and columns, and calls `open`. The
    copy which that returns makes the samples. Its attributes are its recipe, so none can be forgotten.
    """

    column: str = column_of(None)
    name: str = found("")  # its key in the task's `fields`, which is also the name of its array
    is_validation: bool = found(False)
    auto: frozenset[str] = found(frozenset())  # the attributes whose settings are `auto`
    data_prefix: str = found("data.")  # or `data.sources.NAME.`
    given: frozenset[str] = found(frozenset())  # the attributes that were given a value in place of their setting's
    is_added: bool = found(False)  # whether it is one of the setting `fields`
    is_beside_label: bool = found(False)  # whether another field is named `label`, and so has that role
    own_words: Mapping[str, str] = found()  # what its errors say in place of some settings' names

    usual_names: ClassVar[tuple[str, ...]] = ()  # see `own`
    labels_in: ClassVar[str] = ""  # the attribute that names a column of labels, whose classes `open` is given
    finds_columns: ClassVar[bool] = False  # whether `open` finds those not named, and `recipe` records them all
    file_cells: ClassVar[Any] = ()  # the `FileCells` of an open field, whose paths are fetched ahead
    padding_value: ClassVar[Any] = 0  # of a field that makes one array. One with more overrides `padding`

    def open(self, table: SplitTable, training: Self | None) -> Self:
        """Checks the field against a split's table, and returns a copy with whatever it has `found` there.

        For the validation split, `training` is the field as it was opened for the training split.
        """
        return self

    @derived
    def padding(self) -> Mapping[str, Any]:
        return {self.name: self.padding_value}

    def measures(self) -> dict[str, Measure]:
        """Its measures, by the names that `buckets.by` has for them. By default, any `lengths` go by its own."""
        return {} if type(self).lengths is Maker.lengths else {self.name: Measure(self.lengths, is_padded=True)}

    def own(self, key: str) -> str:
        """The name of one of its further arrays or roles. Unless the field has a usual name, that goes in front."""
        return f"{self.name}_{key}" if self.usual_names and self.name not in self.usual_names else key

    @property
    def has_classes(self) -> bool:
        return any(declared.key == CLASSES for declared in self.settings().values())

    @property
    def listed_classes(self) -> tuple[Any, ...] | None:
        """Those that it was given in place of `data.classes`."""
        return next((getattr(self, own) for own in self.given if self.settings()[own].key == CLASSES), None)

    @classmethod
    def settings(cls) -> dict[str, Setting]:
        """The settings that the field takes, by attribute."""
        return {own.name: own.metadata["setting"] for own in dataclasses.fields(cls) if "setting" in own.metadata}

    @classmethod
    def arguments(cls) -> list[str]:
        """Its plain attributes, which are neither settings, columns nor found."""
        return [own.name for own in dataclasses.fields(cls) if own.compare and not own.metadata]

    def roles(self, *, optional: bool) -> dict[str, str]:
        """The role of each required column, or of each optional one, by attribute."""
        roles = {own: self.own(role) if role else self.name for own, role in self._declared_roles(optional).items()}
        taken = {own: f"{self.name}_label" for own, role in roles.items() if role == "label" and self.is_beside_label}
        return roles | taken

    def _declared_roles(self, optional: bool) -> dict[str, str | None]:
        declared = [own for own in dataclasses.fields(self) if own.metadata.get("optional") == optional]
        return {own.name: own.metadata["role"] for own in declared}

    def with_columns(self, named: Mapping[str, str]) -> Self:
        """A copy that takes each column that it was not given from `data.columns`."""
        columns: dict[str, Any] = {own: named.get(role) for own, role in self.roles(optional=True).items()}
        for own, role in self.roles(optional=False).items():
            columns[own] = named.get(role, self._declared_roles(False)[own] or role)
        return dataclasses.replace(self, **{own: getattr(self, own) or column for own, column in columns.items()})

    def columns(self) -> dict[str, str]:
        """The columns that the field reads, by role."""
        roles = self.roles(optional=False) | self.roles(optional=True)
        return {role: getattr(self, own) for own, role in roles.items() if getattr(self, own)}

    def columns_if_present(self) -> tuple[str, ...]:
        """Further columns to read if the table has them. `table.index.schema` tells which it has."""
        return ()

    @property
    def is_of_a_source(self) -> bool:
        return self.data_prefix != "data."

    def quoted(self, role: str | None = None) -> str:
        """A column as the user names it, such as `data.columns.label=species`, for a message."""
        return f"{self.data_prefix}columns.{role or self.name}={self.columns()[role] if role else self.column}"

    def stored_as(self, column: str) -> dict[str, Any]:
        """The part of `static_recipe` that decides one of its columns. It is empty if that is stored as it is."""
        return self.static_recipe()

    def recipe(self) -> dict[str, Any]:
        """Each attribute that changes the batches, under its setting's key."""
        recipe = {}
        for own in dataclasses.fields(self):
            declared = own.metadata.get("setting", Setting(f"fields.{self.name}.{own.name}"))
            is_elsewhere = declared.is_shared or "role" in own.metadata  # the pipeline's recipe has those
            if own.compare and not is_elsewhere and (not declared.matters_if or getattr(self, declared.matters_if)):
                recipe[declared.key] = getattr(self, own.name)
        if self.has_classes and (self.is_added or self.listed_classes):
            recipe[f"the classes listed in fields.{self.name}"] = self.listed_classes
        return recipe
