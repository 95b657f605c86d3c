"""Opens a saved model: to run it on a table, or for `headrace.load_model`."""

from typing import Any

from torch import nn

from headrace.config.pipeline_settings import Data
from headrace.config.shipped import defaults
from headrace.config.training_settings import RunSettings
from headrace.errors import HeadraceError
from headrace.imports import application
from headrace.lake.indexing import index_table
from headrace.lake.schema import find_field
from headrace.lake.selection import Selection
from headrace.lake.storage import Storage
from train.objectives.base import Objective
from train.objectives.custom import Custom
from train.rank.weights import trained_model
from train.state.checkpoints import read_model_file
from train.state.saved_model import as_trained, changed
from train.workflows.objective import objective_of


def open_for_table(settings: RunSettings, storage: Storage) -> tuple[RunSettings, dict[str, Any]]:
    """Returns the settings under which `model.init_from` reads the table, and the content of that file.

    Each role keeps the column that it had in training, unless the user names another or the table lacks that.
    """
    saved, data = read_model_file(storage, str(settings.model.init_from)), settings.data
    if data.is_stand_in and application.is_bundled(data.val_path or data.path) and not saved["trained_on_sample"]:
        raise HeadraceError("Give the table to run the model on: data.path=…, or data=sample for the bundled sample.")
    settings = as_trained(settings, saved)
    given, usual, trained = data.columns, defaults()["data"]["columns"] | {"mask": "mask"}, saved["columns"]
    open_roles = {role: name for role, name in trained.items() if given.get(role, usual.get(role)) == usual.get(role)}
    unusual = {name for role, name in open_roles.items() if name != usual.get(role, name)}
    lacking = lacking_columns(settings.each_table()[0].data, storage, unusual) if unusual else set()
    columns = given | {role: usual[role] if name in lacking else name for role, name in open_roles.items()}
    return changed(settings, {"data.columns": columns}), saved


def lacking_columns(data: Data, storage: Storage, names: set[str]) -> set[str]:
    """Those of some columns that a table does not have."""
    assert data.path
    table = index_table(storage, Selection(path=data.path, path_setting=data.setting("path"), version=data.version))
    stored = {name for name in names for schema in table.schemas.values() if find_field(schema, name)}
    return names.difference(stored, table.listing.partitions)


def saved_objective(settings: RunSettings, saved: dict[str, Any]) -> Objective:
    """The model half of a saved model's task. `settings` are as `as_trained` gives them."""
    facts = {name: value for name, value in saved.items() if name != "model"}
    if settings.task.name == "raw":  # its loss is not needed
        return Custom(settings.model, facts, loss=lambda model, batch: None)
    return objective_of(settings, facts)


def open_model(settings: RunSettings) -> tuple[nn.Module, RunSettings, dict[str, Any]]:
    """Returns the module of `model.init_from`, and the settings and facts by which to preprocess its inputs."""
    saved = read_model_file(Storage(settings.storage, settings.cache), str(settings.model.init_from))
    settings = as_trained(settings, saved)
    objective = saved_objective(settings, saved)
    unnormalised = {"mean": [0] * 3, "std": [1] * 3} if objective.model_normalises else {}
    return trained_model(objective, saved), settings, {**objective.facts, **unnormalised}
