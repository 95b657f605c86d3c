"""Makes a task of fields. This is the one place where settings become a field's values."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from operator import attrgetter, or_
from typing import Any, TypeVar

import numpy as np

from headrace.config.numbers import as_declared
from headrace.errors import HeadraceError
from headrace.fields.base import Field
from headrace.fields.image import Image, Reader
from headrace.order.draws import Keys, derive
from headrace.samples.base import Batch, Context, Cost, Made, Normalization, Runs, Samples
from headrace.samples.rows import Rows

SomeField = TypeVar("SomeField", bound=Field)

_LEAST_SECONDS, _LEAST_GIL_SHARE = 0.05e-6, 0.1  # of picking a row, which is all that a task without fields does


def configured(field: SomeField, context: Context) -> SomeField:
    """The field, with the settings and columns in place of each value that it was not given."""
    settings, values, auto = context.settings, {}, set()
    for attribute, declared in field.settings().items():
        if getattr(field, attribute) is ...:
            section_name, _, name = declared.key.rpartition(".")
            section = attrgetter(section_name)(settings) if section_name else settings
            values[attribute] = getattr(section, name)
            if section.is_auto(name):
                auto.add(attribute)
    values |= {"is_validation": context.training is not None, "data_prefix": settings.data.setting("")}
    return replace(field.with_columns(settings.data.columns), auto=frozenset(auto), **values)


class ImageColumn(Image):
    """The field of `data.columns.image`, already open, for a `Samples` to build on. See `Image.open_with`."""

    def __init__(self, context: Context, training: Any = None, *, annotations: Reader | None = None) -> None:
        field = configured(Image(name="image"), context).open_with(context.table, training, annotations)
        vars(self).update(vars(field))


class FieldSamples(Samples):
    """A task that is nothing but its `fields`, from which all that `Samples` asks for follows.

    The fields run in their order, and the last to find a row bad gives the reason. The other keys of
    `task.samples` go to the fields that have such arguments. A null leaves a field's own value.
    """

    fields: Mapping[str, Field] = {}
    is_thread_safe = declares_inputs = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "fields" not in vars(cls):
            return
        cls.fields = {name: replace(field, name=name) for name, field in cls.fields.items()}
        fields = cls.fields.values()
        cls.roles = tuple(role for field in fields for role in field.roles(optional=False).values())
        cls.optional_roles = tuple(role for field in fields for role in field.roles(optional=True).values())
        cls.padding = {name: value for field in fields for name, value in field.padding.items()}
        cls.labels_are_classes = all(field.labels_are_classes for field in fields)
        for fact in ("labels_may_be_flags", "packs_rows", "keeps_rows_whole"):
            setattr(cls, fact, any(getattr(field, fact) for field in fields))
        cls.can_predict = vars(cls).get("can_predict", False)

    def __init__(self, context: Context, **arguments: Any) -> None:
        super().__init__(context)
        if unknown := arguments.keys() - {name for field in self.fields.values() for name in field.arguments()}:
            raise TypeError(f"it got an unexpected keyword argument {min(unknown)!r}")
        trained = context.training.fields if context.training else {}
        of_fields = {name: value for field in self.fields.values() for name, value in field.padding.items()}
        own_padding = {name: value for name, value in self.padding.items() if of_fields.get(name, ...) is not value}
        self.fields = dict(self.fields)
        for name, field in self.fields.items():
            own = {key: arguments[key] for key in field.arguments() if arguments.get(key) is not None}
            field = configured(replace(field, **as_declared(type(field), own)), context)
            self.fields[name] = field.open(context.table, trained.get(name))
        fields = self.fields.values()
        self.padding = {name: value for field in fields for name, value in field.padding.items()}
        if len(self.padding) < sum(len(field.padding) for field in fields):
            raise HeadraceError(f"Two of the fields {', '.join(self.fields)} make the same array. Leave one out.")
        self.padding |= own_padding  # a subclass may make arrays of its own
        self.narrow += tuple(name for field in fields for name in field.narrow if name not in self.narrow)
        self.counters += tuple(name for field in fields for name in field.counters if name not in self.counters)
        self.ragged += tuple(name for field in fields for name in field.ragged)
        seconds = max(_LEAST_SECONDS, sum(field.cost.seconds for field in fields))
        self.cost = Cost(seconds, sum(field.cost.bytes for field in fields))
        self.gil_share = max((field.gil_share for field in fields), default=_LEAST_GIL_SHARE)
        self.hint_bytes = max((field.hint_bytes for field in fields), default=0)
        if sum(bool(field.hint_bytes) for field in fields) > 1:
            self.hint_bytes = 0  # a row has room for one field's
        self.is_bucketed = any(field.is_bucketed for field in fields)
        self.is_thread_safe = self.is_thread_safe and all(field.is_thread_safe for field in fields)
        self.images = self.fields.get("image")
        self.vocabulary = getattr(self.fields.get("text"), "vocabulary", None)

    @classmethod
    def columns_read(cls, named: Mapping[str, str]) -> dict[str, str | None]:
        columns: dict[str, str | None] = {}
        for field in cls.fields.values():
            for role, column in field.with_columns(named).columns().items():
                if columns.setdefault(role, column) != column:
                    raise HeadraceError(f"A task has one {role}, but its fields read {columns[role]} and {column}.")
        return super().columns_read(named) | columns  # a subclass may have added roles

    @classmethod
    def columns_if_present(cls, named: Mapping[str, str]) -> tuple[str, ...]:
        return tuple(name for field in cls.fields.values() for name in field.with_columns(named).columns_if_present())

    def make(self, rows: Rows, keys: Keys) -> Made:
        """Fields of one kind would draw alike from the same keys, so each after the first gets keys of its own."""
        made, kinds = Made({}, {}), set()
        for name, field in self.fields.items():
            made |= field.make(rows, derive(keys, "field", name) if type(field) in kinds else keys)
            kinds.add(type(field))
        return made

    def collate(self, batch: Batch) -> Batch:
        for field in self.fields.values():
            batch = field.collate(batch)
        return batch

    def lengths(self, rows: Rows) -> np.ndarray:
        return next(field for field in self.fields.values() if field.packs_rows or field.is_bucketed).lengths(rows)

    def pack(self, rows: Rows, runs: Runs, arrays: Batch) -> dict[int, str]:
        (field,) = self.fields.values()
        return field.pack(rows, runs, arrays)

    def static(self, rows: Rows) -> Made:
        return reduce(or_, (Made(*field.static(rows)) for field in self.fields.values()), Made({}, {}))

    def static_bytes(self) -> float | None:
        return sum(field.static_bytes() or 0 for field in self.fields.values()) or None

    def static_recipe(self) -> dict[str, Any]:
        return _merged({name: field.static_recipe() for name, field in self.fields.items()})

    def recipe(self) -> dict[str, Any]:
        return _merged({name: field.recipe() for name, field in self.fields.items()})

    def facts(self) -> dict[str, Any]:
        return _merged({name: field.facts() for name, field in self.fields.items()})

    def normalizations(self) -> dict[str, Normalization]:
        of_fields = {name: own for field in self.fields.values() for name, own in field.normalizations().items()}
        stated = super().normalizations()  # in `facts`, which a subclass may override, for the first field's images
        if next(iter(of_fields), None) in stated:
            stated = {
                name: of_fields.get(name, own)._replace(mean=own.mean, std=own.std) for name, own in stated.items()
            }
            return of_fields | stated
        return of_fields or stated


def _merged(by_field: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Joins the fields' values. A key that an earlier field has taken gets the field's name after it."""
    merged: dict[str, Any] = {}
    for name, values in by_field.items():
        merged |= {f"{key} of {name}" if key in merged else key: value for key, value in values.items()}
    return merged
