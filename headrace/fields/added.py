"""Adds the fields of the setting `fields` to any task."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headrace.config.pipeline_settings import Data, PipelineSettings
from headrace.config.section import Target
from headrace.config.targets import instantiate, resolve
from headrace.errors import HeadraceError
from headrace.fields import values
from headrace.fields.base import Field
from headrace.fields.samples import FieldSamples
from headrace.order.draws import Keys, derive
from headrace.samples.base import Batch, Context, Cost, Made, Normalization, Samples
from headrace.samples.rows import Rows
from headrace.transforms.fingerprint import fingerprint

_RESERVED = ("row_id", "valid", "source")


def built(targets: Mapping[str, Target]) -> dict[str, Field]:
    fields = {name: instantiate(target, f"fields.{name}") for name, target in targets.items()}
    for name, field in fields.items():
        if not isinstance(field, Field):
            raise HeadraceError(f"fields.{name} must be a field, such as headrace.fields.Image(), not {field!r}.")
        if name in _RESERVED:
            raise HeadraceError(f"A batch has a {name} of its own. Rename fields.{name}, and give it column={name}.")
        if field.name not in ("", name):
            raise HeadraceError(f"A field is named by its key, so fields.{name} cannot have name={field.name}.")
    return {name: replace(field, is_added=True) for name, field in fields.items()}


def column_settings(task: type[Samples], data: Data) -> dict[str, str]:
    """The setting that names the column of each role, if that is one of a field of `fields`."""
    added = [field for field in task.fields.values() if field.is_added]
    settings = {role: own for field in added for role, own in values.column_settings(field, data).items()}
    for field in added:
        if field.name == getattr(task, "label_field", None):
            settings["label"] = settings[field.roles(optional=False)[field.labels_in]]
    return settings


def check(task: type[Samples], settings: PipelineSettings) -> None:
    """Raises for the settings that cannot act together with the task's added fields."""
    data = settings.data
    for field in [field for field in task.fields.values() if field.is_added]:
        name, resolved = field.name, field.with_columns(data.columns)
        roles = [*field.roles(optional=False).items(), *field.roles(optional=True).items()]
        if name == getattr(task, "label_field", None):
            roles.append((field.labels_in, "label"))
        for attribute, role in roles:
            if values.is_written(role, data.columns) and (column := getattr(resolved, attribute)) != data.columns[role]:
                raise HeadraceError(
                    f"{data.setting('columns')}.{role}={data.columns[role]} cannot act, since fields.{name} reads "
                    f"{column}. Leave it out, and name the column in fields.{name}.{attribute}."
                )
        if name == getattr(task, "main_field", None) and (listed := field.listed_classes):
            if data.classes not in (None, listed):
                raise HeadraceError(f"data.classes differs from the classes of fields.{name}. Leave one out.")
            if settings.sampling.balance:
                raise HeadraceError(f"For sampling.balance, list the classes of fields.{name} in data.classes instead.")
        if settings.batch_mix.is_on and set(task.padding) not in ({"image", "label"}, {"image", "mask"}):
            raise HeadraceError(
                "batch_mix mixes an `image` and its `label` or `mask`, and nothing else, but with `fields` a sample "
                f"has {', '.join(task.padding)}. Name the fields so, with column=, or leave batch_mix out."
            )


def task_class(settings: PipelineSettings) -> type[Samples]:
    return with_fields(resolve(settings.task.samples, "task.samples"), built(settings.fields))


def with_fields(task: type[Samples], added: Mapping[str, Field]) -> type[Samples]:
    """The class of a task that has further fields. One that has the name of a field of the task's takes its place."""
    if not added:
        return task
    fields = {**task.fields, **added}
    if len(fields) > 1 and (task.packs_rows or any(field.packs_rows for field in added.values())):
        raise HeadraceError("A packed sequence is made of several rows, so no other field can go with it. Use `map`.")

    label_is_taken = "label" in task.roles and not task.fields
    if "label" in added and "label" not in task.fields and (label_is_taken or getattr(task, "main_field", None)):
        raise HeadraceError("The task has classes of its own. Rename fields.label, and name its column with column=.")

    def recipe(self: Any) -> dict[str, Any]:
        code = {f"the code of fields.{name}": fingerprint(type(field)) for name, field in added.items()}
        return base.recipe(self) | code | {"the order of fields": list(added)}  # which decides their draws

    def reduce(self: Any) -> tuple[Any, ...]:  # a pickle cannot name this class
        return _blank, (task, added), vars(self)

    base = task if issubclass(task, FieldSamples) else _Beside
    members = {"fields": fields, "task_class": task, "recipe": recipe, "__reduce__": reduce}
    members["label_is_taken"] = label_is_taken
    extended: Any = type(task.__name__, (base,), members)
    replaced = {name for own in added.keys() & task.fields.keys() for name in task.fields[own].padding}
    extended.padding = {name: own for name, own in task.padding.items() if name not in replaced} | extended.padding
    extended.roles = tuple(dict.fromkeys([*task.roles, *extended.roles]))
    extended.optional_roles = tuple(dict.fromkeys([*task.optional_roles, *extended.optional_roles]))
    if base is _Beside:
        extended.labels_are_classes &= task.labels_are_classes
        if label_is_taken:
            extended.labels_may_be_flags = task.labels_may_be_flags
    return extended


def _blank(task: type[Samples], added: Mapping[str, Field]) -> Samples:
    return object.__new__(with_fields(task, added))


class _Beside(FieldSamples):
    """Some fields beside a task that is written by hand. That runs first."""

    task_class: type[Samples]

    def __init__(self, context: Context, **arguments: Any) -> None:
        self.task = task = self.task_class(
            replace(context, training=getattr(context.training, "task", None)), **arguments
        )
        super().__init__(context)
        if shared := task.padding.keys() & {name for field in self.fields.values() for name in field.padding}:
            raise HeadraceError(f"Both the task and one of `fields` make {min(shared)}. Rename the field.")
        self.padding = {**task.padding, **self.padding}
        self.narrow, self.counters = task.narrow + self.narrow, task.counters + self.counters
        self.cost = Cost(task.cost.seconds + self.cost.seconds, task.cost.bytes and task.cost.bytes + self.cost.bytes)

    def make(self, rows: Rows, keys: Keys) -> Made:
        return Made(*self.task.make(rows, keys)) | super().make(rows, derive(keys, "fields"))

    def collate(self, batch: Batch) -> Batch:
        return super().collate(self.task.collate(batch))

    def recipe(self) -> dict[str, Any]:
        return {f"{key} of fields": value for key, value in super().recipe().items()} | self.task.recipe()

    def static(self, rows: Rows) -> Made:
        return Made(*self.task.static(rows)) | super().static(rows)

    def static_recipe(self) -> dict[str, Any]:
        return {f"{key} of fields": value for key, value in super().static_recipe().items()} | self.task.static_recipe()

    def facts(self) -> dict[str, Any]:
        return super().facts() | self.task.facts()

    def normalizations(self) -> dict[str, Normalization]:
        of_fields = {name: own for field in self.fields.values() for name, own in field.normalizations().items()}
        return of_fields | self.task.normalizations()
