"""What the fields have in common whose cells are files, or the paths of files."""

from dataclasses import dataclass
from typing import Any

from headrace.cells.confinement import Confinement, listed_folders
from headrace.cells.files import FileCells
from headrace.cells.paths import FileKind, NamedFiles
from headrace.fields.base import Field, derived, setting
from headrace.samples.base import SplitTable


@dataclass(frozen=True, kw_only=True)
class FileField(Field):
    """A field that decodes files. It owns the settings that say where a cell's path may lead."""

    root: str | None = setting("data.image_root")
    # This decides which rows are bad. Unless bad rows are replaced, that only decides whether a run stops.
    confine_paths: bool = setting("data.confine_paths", matters_if="max_bad_rows")
    max_bad_rows: int = setting("data.max_bad_rows", is_shared=True)
    path: Any = setting("data.path", is_shared=True)
    val_path: Any = setting("data.val_path", is_shared=True)

    @derived
    def labels_are_classes(self) -> bool:
        return self.name != "label"

    @property
    def file_cells(self) -> list[FileCells]:
        return [value for value in vars(self).values() if isinstance(value, FileCells)]

    def named_files(self, table: SplitTable, kind: FileKind) -> NamedFiles:
        """What fetches the files of a split's paths. Those in a snapshot still start at the user's own table."""
        index = table.source or table.index
        path, root = (self.is_validation and self.val_path) or self.path, self.root or index.root
        folders = listed_folders(path, index) if isinstance(path, tuple) and not self.root else []
        confinement = Confinement(folders or [root]) if self.confine_paths else None
        return NamedFiles(table.storage, root, confinement, kind, f"{self.data_prefix}image_root")
