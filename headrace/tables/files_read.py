"""Lists the files whose content reaches a pipeline's batches, so that its results can be kept as private."""

from collections.abc import Iterator, Sequence

from headrace.config.pipeline_settings import PipelineSettings
from headrace.fields import ImageWithMask
from headrace.fields.added import task_class
from headrace.fields.files import FileField
from headrace.lake.index import Index
from headrace.lake.privacy import files_behind
from headrace.lake.storage import Storage
from headrace.tables.indexed import source_of


def files_read(storage: Storage, settings: PipelineSettings, indexes: Sequence[Index]) -> Iterator[str]:
    """Yield the URLs of the files of these splits, and of a sample of the files that their cells name."""
    of_files = [field for field in task_class(settings).fields.values() if isinstance(field, FileField)]
    for index in indexes:
        for name, table in (index.sources or {"": index}).items():
            data = settings.by_source()[source_of(name, settings.data.sources)].data if name else settings.data
            root = data.image_root or table.root
            by_root = {root: {data.columns.get(role, role) for role in ("image", "mask")}}
            for field in (field.with_columns(data.columns) for field in of_files):
                own_root = field.root if "root" in field.given else root
                columns = {field.column, field.mask} if isinstance(field, ImageWithMask) else {field.column}
                by_root.setdefault(own_root or table.root, set()).update(columns)
            for folder, columns in by_root.items():
                yield from files_behind(storage, table, columns, folder)
