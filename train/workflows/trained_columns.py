"""Finds a saved model's columns in another table."""

from collections.abc import Mapping

from headrace.config.shipped import defaults
from headrace.config.training_settings import RunSettings
from headrace.lake.indexing import index_table
from headrace.lake.schema import find_field
from headrace.lake.selection import Selection
from headrace.lake.storage import Storage


def present_columns(settings: RunSettings, storage: Storage, names: set[str]) -> set[str]:
    """Those of some columns that the table has. Of several sources, the first is looked at."""
    data = settings.each_table()[0].data
    assert data.path
    selection = Selection(path=data.path, path_setting=data.setting("path"), version=data.version)
    table = index_table(storage, selection)
    schemas = table.schemas.values()
    return {name for name in names if name in table.listing.partitions or any(find_field(own, name) for own in schemas)}


def with_trained_columns(settings: RunSettings, storage: Storage, trained: Mapping[str, str]) -> RunSettings:
    """Each role keeps the column that it had in training, unless the user names another or the table lacks that."""
    given, usual = settings.data.columns, defaults()["data"]["columns"] | {"mask": "mask"}
    open_roles = {role: name for role, name in trained.items() if given.get(role, usual.get(role)) == usual.get(role)}
    unusual = {name for role, name in open_roles.items() if name != usual.get(role, name)}
    lacking = unusual - present_columns(settings, storage, unusual) if unusual else set()
    columns = given | {role: usual[role] if name in lacking else name for role, name in open_roles.items()}
    return settings.model_copy(update={"data": settings.data.model_copy(update={"columns": columns})})
