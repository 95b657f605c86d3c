"""Times a user's own function through `pipe.loader()`, beside a DataLoader that runs it on rows in memory.

The function decodes a photo with Pillow, and crops, flips and normalises it with torchvision. `fields.Image` does the
same work in Headrace's kernel. All have a worker for each core, and hand over normalised float32 batches. In each
round, a new loader of each kind is timed for two whole epochs, and then a slow loop's wait for a batch that is ready.
"""

import io
import time
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torchvision.transforms import v2

import headrace
from benchmarks.commands import parser_with_inputs
from benchmarks.loaders.common import MEAN, STD
from benchmarks.tables import photos_in, write_table
from benchmarks.workloads import CORES, WORKLOADS
from headrace import fields

_BATCH_SIZE, _READY_BATCH_SIZE, _SIDE = 64, 128, 224
_STEP_SECONDS = 0.25  # of the slow loop, in which the workers make more than one batch
_TARGETS = {"DataLoader": "", "map": "at least 1", "fields.Image": "at least 3"}


def transforms():
    to_floats = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(list(MEAN), list(STD))]
    return [v2.RandomResizedCrop(_SIDE), v2.RandomHorizontalFlip(), *to_floats]


class ToSample:
    def __init__(self):
        self.transform = v2.Compose(transforms())

    def __call__(self, row):
        return {"image": self.transform(Image.open(io.BytesIO(row["image"])).convert("RGB")), "label": row["label"]}


class InMemory(torch.utils.data.Dataset):
    def __init__(self, table):
        self.rows, self.function = pq.read_table(table, columns=["image", "label"]).to_pylist(), ToSample()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        return self.function(self.rows[number])


def loader_of(name, table, batch_size=_BATCH_SIZE):
    if name == "DataLoader":
        options = {"shuffle": True, "drop_last": True, "num_workers": CORES, "persistent_workers": True}
        return torch.utils.data.DataLoader(InMemory(table), batch_size, **options)
    typed = f"data.path={table}", f"loader.batch_size={batch_size}"
    if name == "map":
        return headrace.load(*typed, "data.keep=[image,label]", map=ToSample()).loader(workers=CORES)
    made = {"image": fields.Image(augment=transforms()), "label": fields.Label()}
    return headrace.load(*typed, fields=made).loader(workers=CORES)


def rates(name, table):
    """Images per second in each of two epochs. The first includes the start of the workers, and Headrace's reads."""
    loader, measured = loader_of(name, table), []
    for _ in range(2):
        began = time.perf_counter()
        measured.append(sum(len(batch["image"]) for batch in loader) / (time.perf_counter() - began))
    return measured


def ready_milliseconds(table, count):
    """For `count` batches, the time that `next` and the freeing of the batch before take: on the clock, and of CPU."""
    batches, seconds = chain.from_iterable(repeat(loader_of("fields.Image", table, _READY_BATCH_SIZE))), []
    held = [next(batches)]
    time.sleep(4 * _STEP_SECONDS)  # for the workers to get ahead
    for _ in range(count):
        time.sleep(_STEP_SECONDS)
        clock, cpu = time.perf_counter(), time.thread_time()
        held[0] = next(batches)
        seconds.append((time.perf_counter() - clock, time.thread_time() - cpu))
    return 1000 * np.array(seconds)


def report(measured, waits):
    """`measured` has each loader's rates by round and epoch. A ratio is the median of the rounds' own ratios."""
    lines = ["| loader | images/s, first epoch | second | ratio to the DataLoader | target |", "|---|---|---|---|---|"]
    for name, own in measured.items():
        figures = [f"{np.median(epoch):,.0f} ({epoch.min():,.0f}–{epoch.max():,.0f})" for epoch in np.transpose(own)]
        first, second = np.median(np.divide(own, measured["DataLoader"]), axis=0)
        lines.append(f"| {name} | {' | '.join(figures)} | {first:.2f}, {second:.2f} | {_TARGETS[name]} |")
    (clock, cpu), (slow_clock, _) = np.percentile(waits, [50, 90], axis=0)
    return "\n".join(lines) + (
        f"\n\nRounds: {len(measured['DataLoader'])}. A ready batch of {_READY_BATCH_SIZE} normalised images takes "
        f"{clock:.2f} ms of the training thread ({cpu:.2f} ms of CPU), and nine in ten take under {slow_clock:.2f} ms. "
        "The target is under 1 ms."
    )


def main():
    parser = parser_with_inputs(__doc__)
    parser.add_argument("--rows", type=int, default=1920, help=f"in an epoch; at least {_READY_BATCH_SIZE}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=210, help="no further round starts that would end later")
    parser.add_argument("--ready-batches", type=int, default=12, help="in a round")
    args, began = parser.parse_args(), time.monotonic()
    torch.set_num_threads(1)
    if not ((table := Path(args.scratch) / f"functions-{args.rows}") / "_SUCCESS").exists():
        photos = [path.read_bytes() for path in photos_in(args.photos)]
        write_table(table, WORKLOADS["photos"], {"image": photos}, args.rows)
    measured, waits = {name: [] for name in _TARGETS}, []
    for done in range(1, args.rounds + 1):
        for name, own in measured.items():
            own.append(rates(name, table))
        waits.extend(ready_milliseconds(table, args.ready_batches))
        if (time.monotonic() - began) / done * (done + 1) > args.seconds:
            break
    print(report(measured, waits))


if __name__ == "__main__":
    main()
