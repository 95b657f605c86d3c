"""Packs a folder of images, COCO JSON, CSV or JSON Lines into partitioned parquet. It never overwrites.

python -m app.pack pack.source=pets/ pack.out=lake/pets
python -m app.pack pack.source=reviews.csv pack.out=lake/reviews pack.partition_by=[year]
"""

from app import command
from app.settings import Settings
from pipelines.core.errors import human_bytes
from pipelines.lake.storage import Storage, shown
from pipelines.packing.pack import pack


def main(settings: Settings) -> None:
    storage = Storage(settings.storage, settings.cache)
    packed = pack(settings.pack, storage, image_column=settings.data.columns["image"])
    for note in packed.notes:
        print(note)
    size, out = human_bytes(packed.bytes), shown(str(settings.pack.out))
    print(f"Packed {packed.rows:,} rows into {packed.files:,} file(s), {size}: {out}")
    partitioned = f"; partitioned by {', '.join(packed.partition_by)}" if packed.partition_by else ""
    print(f"Columns: {', '.join(packed.columns)}{partitioned}")


if __name__ == "__main__":
    command.run(main, __doc__)
