"""Times two whole recipes through `pipe.loader()`, beside their peers, to normalised float32 batches.

One is ImageNet's with RandAugment, against timm's own loader on a folder of the same files. The other is SimCLR's two
views, against the fastest of three DataLoaders that hold the files in memory. All have a worker for each core. Each is
timed in a new process, in its first epoch, in which Headrace has no entry points yet, and in its second.
"""

import os
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq

from benchmarks.commands import answer, ask, parser_with_inputs
from benchmarks.workloads import CORES, WORKLOADS

_ROWS, _BATCH_SIZE, _SIDE = 3200, 64, 224
_MOST_SECONDS = 12  # of an epoch; only the slowest peers need longer
_QUEUED_BATCHES = 2 * CORES  # by a DataLoader
_RANDAUGMENT = "rand-m7-mstd0.5-inc1"
_PEERS = {
    "Headrace, RandAugment": ["timm's loader"],
    "Headrace, two views": ["two views, Pillow", "two views, tensors", "two views, albumentations"],
}


class TwoViews:
    """Decodes once. It hands over uint8, and the main process normalises whole batches, which is the faster way."""

    def __init__(self, table, library):
        self.files, self.library = pq.read_table(table, columns=["image"])["image"].to_pylist(), library
        if library == "albumentations":
            import albumentations as A
            import cv2

            cv2.setNumThreads(0)
            steps = [A.RandomResizedCrop((_SIDE, _SIDE), interpolation=cv2.INTER_CUBIC), A.HorizontalFlip()]
            colours = [A.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8), A.ToGray(p=0.2), A.GaussianBlur(0, (0.1, 2), p=0.5)]
            self.transform = A.Compose([*steps, *colours])
        else:
            import torch
            from torchvision.transforms import v2

            torch.set_flush_denormal(True)  # the blur's outer weights are denormal, which Intel's cores are slow on
            steps = [v2.RandomResizedCrop(_SIDE, interpolation="bicubic"), v2.RandomHorizontalFlip()]
            colours = [v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8), v2.RandomGrayscale(0.2)]
            self.transform = v2.Compose(
                [*steps, *colours, v2.RandomApply([v2.GaussianBlur(23)], 0.5), v2.PILToTensor()]
            )

    def __len__(self):
        return len(self.files)

    def __getitem__(self, number):
        import io

        import cv2
        import torch
        from PIL import Image

        if self.library == "Pillow":
            image = Image.open(io.BytesIO(self.files[number])).convert("RGB")
            return [self.transform(image).permute(1, 2, 0) for _ in range(2)]
        image = cv2.imdecode(np.frombuffer(self.files[number], np.uint8), cv2.IMREAD_COLOR_RGB)
        if self.library == "tensors":
            return [self.transform(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0) for _ in range(2)]
        return [self.transform(image=image)["image"] for _ in range(2)]


def epochs_of(name, folder):
    """A function that iterates over one epoch."""
    if name.startswith("Headrace"):
        import headrace

        chosen = "augment=randaugment" if "RandAugment" in name else "task=contrastive"
        return headrace.load(f"data.path={folder}/table", chosen).loader(workers=CORES).__iter__
    import torch

    if name.startswith("timm"):
        from timm.data import create_dataset, create_loader

        options = {"auto_augment": _RANDAUGMENT, "interpolation": "random", "device": torch.device("cpu")}
        dataset = create_dataset("", f"{folder}/files")
        return create_loader(dataset, (3, _SIDE, _SIDE), _BATCH_SIZE, True, num_workers=CORES, **options).__iter__
    from benchmarks.loaders.common import MEAN, STD

    scale, shift = (
        torch.tensor(own).view(3, 1, 1) for own in (1 / (255 * np.float32(STD)), -np.float32(MEAN) / np.float32(STD))
    )

    def normalise(images):
        return images.permute(0, 3, 1, 2).contiguous().float().mul_(scale).add_(shift)

    dataset = TwoViews(f"{folder}/table", name.rpartition(" ")[2])
    loader = torch.utils.data.DataLoader(dataset, _BATCH_SIZE, True, num_workers=CORES, persistent_workers=True)
    return lambda: (list(map(normalise, views)) for views in loader)


def rates(name, folder):
    """Images per second in each of two epochs, from the request for the first batch to the last."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import torch

    torch.set_num_threads(1)
    epoch, measured, draining_seconds = epochs_of(name, folder), [], 0
    for _ in range(2):
        time.sleep(draining_seconds)
        began, count = time.perf_counter(), 0
        for count, _ in enumerate(epoch(), 1):
            if time.perf_counter() > began + _MOST_SECONDS and count % CORES == 0:  # workers deliver in rounds
                # The batches that are queued must not count against the next epoch, so they get twice their time.
                draining_seconds = 2 * _QUEUED_BATCHES * (time.perf_counter() - began) / count
                break
        measured.append(count * _BATCH_SIZE / (time.perf_counter() - began))
    return measured


def main():
    from benchmarks.tables import photos_in, write_table

    parser = parser_with_inputs(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a word in the names of the loaders to time")
    args = parser.parse_args()
    if not ((folder := Path(args.scratch) / "recipes") / "table/_SUCCESS").exists():
        photos = [path.read_bytes() for path in photos_in(args.photos)]
        for number in range(_ROWS):
            (folder / f"files/{number % 10}").mkdir(parents=True, exist_ok=True)
            (folder / f"files/{number % 10}/{number}.jpg").write_bytes(photos[number % len(photos)])
        write_table(folder / "table", WORKLOADS["photos"], {"image": photos}, _ROWS)
    measured = {name: [] for ours, peers in _PEERS.items() for name in (ours, *peers) if args.only in name}
    for _ in range(args.rounds):
        for name, own in measured.items():
            own.append(ask(__spec__.name, "time", name, folder)["rates"])
    print("| loader | images/s, first epoch | second | Headrace's ratio to it |\n|---|---|---|---|")
    for name, own in measured.items():
        ours = measured.get(next(ours for ours, peers in _PEERS.items() if name in (ours, *peers)), own)
        figures = [f"{median(epoch):,.0f} ({min(epoch):,.0f}–{max(epoch):,.0f})" for epoch in zip(*own, strict=True)]
        ratios = np.median(ours, axis=0) / np.median(own, axis=0)
        print(f"| {name} | {' | '.join(figures)} | {ratios[0]:.2f}, {ratios[1]:.2f} |")


if __name__ == "__main__":
    answer({"rates": rates(*sys.argv[2:])}) if sys.argv[1:2] == ["time"] else main()
