"""Packs folders of images, sounds or videos, WebDataset, COCO, VOC, YOLO, CSV or JSON Lines into new parquet.

headrace pack pack.source=pets/ pack.out=lake/pets
headrace pack pack.source=reviews.csv pack.out=lake/reviews pack.partition_by=[year]
"""

import signal
import sys

from app import command
from headrace.config.command_settings import Settings
from headrace.convert.pack import pack
from headrace.errors import printable
from headrace.lake.storage import Storage
from headrace.urls import redact_url


def main(settings: Settings) -> None:
    storage = Storage(settings.storage, settings.cache)
    data = settings.data
    packed = pack(settings.pack, storage, image_column=data.columns["image"], confine_paths=data.confine_paths)
    for line in packed.summary:
        print(printable(redact_url(line)))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding removes the draft
    command.run(main, __doc__)
