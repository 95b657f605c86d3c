"""Runs the static steps once, into ordinary parquet. Train on it with the same settings and snapshot.enabled=true.

python -m app.snapshot data.path=s3://lake/photos snapshot.size=256 snapshot.format=jpeg
"""

from app import command
from app.settings import Settings
from pipelines.build import build_pipeline
from pipelines.core.errors import human_bytes
from pipelines.lake.storage import shown


def main(settings: Settings) -> None:
    enabled = settings.model_copy(update={"snapshot": settings.snapshot.model_copy(update={"enabled": True})})
    for split in build_pipeline(enabled, epochs=1).splits:
        size = human_bytes(sum(file.size for file in split.index.files))
        print(f"The {split.name} snapshot holds {split.index.num_rows:,} rows in {size}: {shown(split.index.root)}")


if __name__ == "__main__":
    command.run(main, __doc__)
