"""Makes a task of fields."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property, reduce
from operator import or_
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.config.numbers import as_declared
from headrace.errors import HeadraceError, in_other_words, reworded
from headrace.fields.base import Field
from headrace.fields.image import Image, Reader
from headrace.fields.sharing import stored_by, with_shared_sizes
from headrace.fields.text import Text
from headrace.fields.values import checked, configured
from headrace.lake.schema import expand_patterns
from headrace.order.draws import Keys, derive
from headrace.samples.base import Batch, Context, Cost, Made, Normalization, RowFailure, Runs, Samples
from headrace.samples.rows import Rows

_LEAST_SECONDS, _LEAST_GIL_SHARE = 0.05e-6, 0.1  # of picking a row, which is all that a task without fields does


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
    is_thread_safe = declares_inputs = tokenises = True
    main_field: str | None = None  # whose classes are the pipeline's: the one named `label`, or the first that has any
    label_field: str | None = None  # that field again, if its labels can have the role `label`
    with_own_classes: tuple[str, ...] = ()  # the fields that take theirs from `Context.field_classes`
    label_is_taken = False  # by a task that is written by hand

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "fields" not in vars(cls):
            return
        has_label = cls.label_is_taken or "label" in cls.fields
        cls.fields = {
            name: replace(checked(field, name), is_beside_label=name != "label" and has_label)
            for name, field in cls.fields.items()
        }
        fields = cls.fields.values()
        cls.roles = tuple(role for field in fields for role in field.roles(optional=False).values())
        cls.optional_roles = tuple(role for field in fields for role in field.roles(optional=True).values())
        cls.padding = {name: value for field in fields for name, value in field.padding.items()}
        for fact in ("packs_rows", "keeps_rows_whole"):
            setattr(cls, fact, any(getattr(field, fact) for field in fields))
        cls.can_predict = vars(cls).get("can_predict", False)
        cls._share_out_classes()

    @classmethod
    def _share_out_classes(cls) -> None:
        fields, label = cls.fields, cls.fields.get("label")
        candidates = ["label"] if label and label.labels_are_classes else [n for n in fields if fields[n].has_classes]
        cls.main_field = candidates[0] if candidates and not cls.label_is_taken else None
        main = fields.get(cls.main_field or "")
        cls.label_field = cls.main_field if main and main.labels_in and not main.is_beside_label else None
        served = cls.label_field if main and not main.listed_classes else None
        cls.with_own_classes = tuple(name for name, field in fields.items() if field.labels_in and name != served)
        cls.labels_are_classes = all(own.labels_are_classes for own in fields.values()) and served == cls.label_field
        cls.labels_may_be_flags = any(own.labels_may_be_flags for own in ([main] if main else fields.values()))
        if cls.label_field and "label" not in cls.roles:
            cls.roles += ("label",)

    def __init__(self, context: Context, **arguments: Any) -> None:
        super().__init__(context)
        of_task = self._of_the_task()
        if unknown := arguments.keys() - {key for name in of_task for key in self.fields[name].arguments()}:
            raise TypeError(f"it got an unexpected keyword argument {min(unknown)!r}")
        trained = context.training.fields if context.training else {}
        of_fields = {name: value for field in self.fields.values() for name, value in field.padding.items()}
        own_padding = {name: value for name, value in self.padding.items() if of_fields.get(name, ...) is not value}
        self.fields = dict(self.fields)
        for name, field in self.fields.items():
            own = {key: arguments[key] for key in field.arguments() if arguments.get(key) is not None}
            field = replace(field, **as_declared(type(field), own)) if name in of_task else field
            field, table = configured(field, context, has_main_classes=name == self.main_field), context.table
            if name in context.field_classes:
                table = replace(table, classes=context.field_classes[name].stored)
            with reworded(field.own_words):
                self.fields[name] = field.open(table, trained.get(name))
        self.fields = with_shared_sizes(self.fields)
        self._classes = {name: own.labels for name, own in context.field_classes.items()}
        self._kept = expand_patterns(context.settings.data.keep, context.index.schema.names, self.padding)
        fields = self.fields.values()
        self.padding = {name: value for field in fields for name, value in field.padding.items()}
        if len(self.padding) < sum(len(field.padding) for field in fields):
            raise HeadraceError(f"Two of the fields {', '.join(self.fields)} make the same array. Leave one out.")
        self.padding |= own_padding  # a subclass may make arrays of its own
        self.narrow += tuple(name for field in fields for name in field.narrow if name not in self.narrow)
        self.counters += tuple(name for field in fields for name in field.counters if name not in self.counters)
        self.ragged += tuple(name for field in fields for name in field.ragged)
        self.joined += tuple(name for field in fields for name in field.joined)
        if context.settings.batch_mix.is_on and (several := [own.name for own in fields if own.joined]):
            raise HeadraceError(f"batch_mix mixes one image of a row, but {several[0]} has a list. Leave it out.")
        seconds = max(_LEAST_SECONDS, sum(field.cost.seconds for field in fields))
        self.cost = Cost(seconds, sum(field.cost.bytes for field in fields))
        self.gil_share = max((field.gil_share for field in fields), default=_LEAST_GIL_SHARE)
        self.hint_bytes = max((field.hint_bytes for field in fields), default=0)
        if sum(bool(field.hint_bytes) for field in fields) > 1:
            self.hint_bytes = 0  # a row has room for one field's
        by, edges = context.settings.buckets.by, context.settings.buckets.edges
        padded = [name for name, field in self.fields.items() if name == by and _is_padded(field)]
        sorted_by = [name for name, field in self.fields.items() if field.is_bucketed or (name in padded and not edges)]
        self.is_bucketed, self._measured = bool(sorted_by), sorted_by or padded
        self.tokenises = self.tokenises and any(field.tokenises for field in fields)
        self.reads_stored_ids = all(field.reads_stored_ids for field in fields)
        self.is_thread_safe = self.is_thread_safe and all(field.is_thread_safe for field in fields)
        self.images = self.fields.get("image") or next((own for own in fields if isinstance(own, Image)), None)
        texts = sorted(fields, key=lambda field: field.name not in Text.usual_names)
        self.vocabulary = next((field.vocabulary for field in texts if hasattr(field, "vocabulary")), None)

    def _of_the_task(self) -> Collection[str]:
        """The fields that the arguments of `task.samples` are for, and which record them for a saved model."""
        return getattr(self, "task_class", type(self)).fields.keys()

    @classmethod
    def columns_read(cls, named: Mapping[str, str]) -> dict[str, str | None]:
        columns: dict[str, str | None] = {}
        for field in cls.fields.values():
            for role, column in field.with_columns(named).columns().items():
                if columns.setdefault(role, column) != column:
                    raise HeadraceError(f"A task has one {role}, but its fields read {columns[role]} and {column}.")
        if cls.label_field:
            field = cls.fields[cls.label_field]
            columns["label"] = getattr(field.with_columns(named), field.labels_in)
        return super().columns_read(named) | columns  # a subclass may have added roles

    @classmethod
    def columns_if_present(cls, named: Mapping[str, str]) -> tuple[str, ...]:
        return tuple(name for field in cls.fields.values() for name in field.with_columns(named).columns_if_present())

    def make(self, rows: Rows, keys: Keys) -> Made:
        """Fields of one kind would draw alike from the same keys, so each after the first gets keys of its own."""
        made, kinds = Made({}, {}), set()
        for name, field in self.fields.items():
            try:
                arrays, bad = field.make(rows, derive(keys, "field", name) if type(field) in kinds else keys)
            except RowFailure as error:
                error.setting = in_other_words(error.setting, field.own_words)
                raise
            made |= Made(arrays, {place: in_other_words(reason, field.own_words) for place, reason in bad.items()})
            kinds.add(type(field))
        return made

    def collate(self, batch: Batch) -> Batch:
        for field in self.fields.values():
            batch = field.collate(batch)
        return batch

    def tokenise(self, rows: Rows) -> pa.Table:
        (field,) = self.fields.values()
        return field.tokenise(rows)

    def lengths(self, rows: Rows) -> np.ndarray:
        measured = [field for name, field in self.fields.items() if field.packs_rows or name in self._measured]
        return reduce(np.add, (field.lengths(rows) for field in measured))

    def pack(self, rows: Rows, runs: Runs, arrays: Batch) -> dict[int, str]:
        (field,) = self.fields.values()
        return field.pack(rows, runs, arrays)

    @cached_property
    def _stored(self) -> dict[str, Field]:
        return stored_by(self.fields, self._kept)

    def static(self, rows: Rows) -> Made:
        return reduce(or_, (Made(*field.static(rows)) for field in self._stored.values()), Made({}, {}))

    def static_bytes(self) -> float | None:
        return sum(field.static_bytes() or 0 for field in self.fields.values()) or None

    def static_recipe(self) -> dict[str, Any]:
        return _merged({name: field.static_recipe() for name, field in self._stored.items()})

    def recipe(self) -> dict[str, Any]:
        return _merged({name: field.recipe() for name, field in self.fields.items()})

    def facts(self) -> dict[str, Any]:
        """`classes` are those of the main field. `field_classes` has those of the fields that have their own.

        `field_arguments` is to the setting `fields` what `task_arguments` is to `task.samples`.
        """
        arguments = {}
        by_field, classes = {name: dict(field.facts()) for name, field in self.fields.items()}, dict(self._classes)
        for name, facts in by_field.items():
            if name not in self._of_the_task() and "task_arguments" in facts:
                arguments[name] = facts.pop("task_arguments")
            if self.fields[name].has_classes and name != self.main_field and "classes" in facts:
                classes[name] = facts.pop("classes")
            elif name == self.main_field and name in classes:
                classes[name] = facts.setdefault("classes", classes[name])
        own = {"field_classes": classes, "field_arguments": arguments}
        return _merged(by_field) | {key: values for key, values in own.items() if values}

    def normalizations(self) -> dict[str, Normalization]:
        of_fields = {name: own for field in self.fields.values() for name, own in field.normalizations().items()}
        stated = super().normalizations()  # in `facts`, which a subclass may override, for the first field's images
        if next(iter(of_fields), None) in stated:
            stated = {
                name: of_fields.get(name, own)._replace(mean=own.mean, std=own.std) for name, own in stated.items()
            }
            return of_fields | stated
        return of_fields or stated


def _is_padded(field: Field) -> bool:
    return any(measure.is_padded for measure in field.measures().values())


def _merged(by_field: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Joins the fields' values. A key that an earlier field has taken gets the field's name after it."""
    merged: dict[str, Any] = {}
    for name, values in by_field.items():
        merged |= {f"{key} of {name}" if key in merged else key: value for key, value in values.items()}
    return merged
