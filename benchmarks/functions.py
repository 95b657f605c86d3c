"""Times a user's own function through `pipe.loader()`, beside a DataLoader that runs it on rows in memory.

The function decodes a photo with Pillow, and crops, flips and normalises it with torchvision. `fields.Image` does the
same work in Headrace's kernel. All have a worker for each core, and hand over normalised float32 batches. Each is timed
in a new process, within its first epoch. So is the wait of a slow loop for a batch of 128 images that is ready.
"""

import io
import sys
import time
from itertools import islice
from statistics import median

import pyarrow.parquet as pq

from benchmarks.commands import answer, ask, parser_with_inputs
from benchmarks.workloads import CORES, WORKLOADS

_BATCH_SIZE, _SIDE = 64, 224
_SECONDS = 4  # of a rate
_READY_BATCH_SIZE, _READY_BATCHES = 128, 15
_PEER = "DataLoader"
_TARGETS = {_PEER: "", "Headrace, map": "at least 1", "Headrace, fields.Image": "at least 3"}


def transforms():
    import torch
    from torchvision.transforms import v2

    from benchmarks.loaders.common import MEAN, STD

    to_floats = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(list(MEAN), list(STD))]
    return [v2.RandomResizedCrop(_SIDE), v2.RandomHorizontalFlip(), *to_floats]


class ToSample:
    def __init__(self):
        from torchvision.transforms import v2

        self.transform = v2.Compose(transforms())

    def __call__(self, row):
        from PIL import Image

        return {"image": self.transform(Image.open(io.BytesIO(row["image"])).convert("RGB")), "label": row["label"]}


class InMemory:
    def __init__(self, table):
        self.rows, self.function = pq.read_table(table, columns=["image", "label"]).to_pylist(), ToSample()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        return self.function(self.rows[number])


def loader_of(name, table, batch_size=_BATCH_SIZE):
    import torch

    torch.set_num_threads(1)
    if name == _PEER:
        return torch.utils.data.DataLoader(InMemory(table), batch_size, True, num_workers=CORES, drop_last=True)
    import headrace
    from headrace import fields

    typed = f"data.path={table}", f"loader.batch_size={batch_size}"
    if name.endswith("map"):
        return headrace.load(*typed, "data.keep=[image,label]", map=ToSample()).loader(workers=CORES)
    made = {"image": fields.Image(augment=transforms()), "label": fields.Label()}
    return headrace.load(*typed, fields=made).loader(workers=CORES)


def check(batch, batch_size):
    images = batch["image"]
    assert images.shape == (batch_size, 3, _SIDE, _SIDE) and images.element_size() == 4 and images.min() < 0


def rate(name, table):
    """Images per second, over whole rounds of the workers, after the rounds in which they start."""
    batches = iter(loader_of(name, table))
    check(next(batches), _BATCH_SIZE)
    for _ in islice(batches, 3 * CORES - 1):
        pass
    began, count = time.perf_counter(), 0
    for count, _ in enumerate(batches, 1):
        if time.perf_counter() > began + _SECONDS and count % CORES == 0:
            break
    return count * _BATCH_SIZE / (time.perf_counter() - began)


def ready_milliseconds(table):
    """The median time of `next`, with the freeing of the batch before, in a loop whose steps leave time to spare."""
    batches, seconds = iter(loader_of("Headrace, fields.Image", table, _READY_BATCH_SIZE)), []
    check(batch := next(batches), _READY_BATCH_SIZE)
    time.sleep(1)
    for _ in range(_READY_BATCHES):
        time.sleep(0.2)
        began = time.perf_counter()
        batch = next(batches)
        seconds.append(time.perf_counter() - began)
    check(batch, _READY_BATCH_SIZE)
    return 1000 * median(seconds)


def main():
    from benchmarks.tables import prepare

    parser = parser_with_inputs(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    table = prepare(WORKLOADS["photos"], args.photos, args.scratch)
    rates, waits = {name: [] for name in _TARGETS}, []
    for _ in range(args.rounds):
        for name, own in rates.items():
            own.append(ask(__spec__.name, "rate", name, table)["figure"])
        waits.append(ask(__spec__.name, "ready", table)["figure"])
    print("| loader | images/s | ratio to the DataLoader | target |\n|---|---|---|---|")
    for name, own in rates.items():
        ratio = median(own) / median(rates[_PEER])
        print(f"| {name} | {median(own):,.0f} ({min(own):,.0f}–{max(own):,.0f}) | {ratio:.2f} | {_TARGETS[name]} |")
    print(
        f"\nA ready batch of {_READY_BATCH_SIZE} normalised images takes {median(waits):.2f} ms "
        f"({min(waits):.2f}–{max(waits):.2f}) of the training thread. The target is under 1."
    )


if __name__ == "__main__":
    measure = {"rate": rate, "ready": ready_milliseconds}.get("".join(sys.argv[1:2]))
    answer({"figure": measure(*sys.argv[2:])}) if measure else main()
