"""Applies the static transforms once, and saves the result as ordinary parquet.

To train on it, give the same settings and snapshot.enabled=true.

headrace snapshot data.path=s3://lake/photos snapshot.size=256 snapshot.format=jpeg
"""

from app import command
from headrace.config.command_settings import Settings
from headrace.errors import human_bytes
from headrace.pipeline.pipeline import build_pipeline
from headrace.urls import redact_url


def main(settings: Settings) -> None:
    for split in build_pipeline(settings.changed({"snapshot.enabled": True}), epochs=1).splits:
        for index in split.index.tables:
            size = human_bytes(sum(file.size for file in index.files))
            print(f"The {split.name} snapshot holds {index.num_rows:,} rows in {size}: {redact_url(index.root)}")


if __name__ == "__main__":
    command.run(main, __doc__)
