"""Lists the files whose content reaches a pipeline's batches, so that its results can be kept as private."""

from collections.abc import Iterator, Sequence

from headrace.config.pipeline_settings import PipelineSettings
from headrace.lake.index import Index
from headrace.lake.privacy import files_behind
from headrace.lake.storage import Storage
from headrace.tables.indexed import source_of


def files_read(storage: Storage, settings: PipelineSettings, indexes: Sequence[Index]) -> Iterator[str]:
    """Yield the URLs of the files of these splits, and of a sample of the image files that their cells name."""
    for index in indexes:
        for name, table in (index.sources or {"": index}).items():
            data = settings.by_source()[source_of(name, settings.data.sources)].data if name else settings.data
            columns = {data.columns.get(role, role) for role in ("image", "mask")}
            yield from files_behind(storage, table, columns, data.image_root or table.root)
