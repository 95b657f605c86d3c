"""The loaders that Headrace is measured against. Each runs in a process of its own and prints its speed.

python -m tests.benchmarks.peers LOADER WORKLOAD TABLE EPOCHS
"""

import json
import os
import sys
import time

import cv2
import numpy as np
import psutil
import pyarrow.parquet as pq

from tests.benchmarks.workloads import WORKLOADS

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


def decode(data):
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)


class InMemory:
    def __init__(self, workload, table):
        rows = pq.read_table(table, columns=["image", "label"])
        self.images, self.labels = rows["image"].to_pylist(), rows["label"].to_numpy()
        self.transforms = workload.transforms()

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return self.transforms(image=decode(self.images[row]))["image"], self.labels[row]


def dataloader(workload, table, epochs):
    """Tuned: bytes already in memory, OpenCV and albumentations, uint8, a persistent worker for each core."""
    from torch.utils.data import DataLoader

    cv2.setNumThreads(0)
    loader = DataLoader(
        InMemory(workload, table),
        batch_size=workload.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=len(psutil.Process().cpu_affinity()),
        persistent_workers=True,
    )
    for _ in range(epochs):
        for batch in loader:
            yield len(batch[0])


_TRANSFORMS = {}


def augment(batch, workload):
    if workload not in _TRANSFORMS:
        cv2.setNumThreads(0)
        _TRANSFORMS[workload] = workload.transforms()
    images = [_TRANSFORMS[workload](image=decode(data))["image"] for data in batch["image"]]
    return {"image": np.stack(images), "label": batch["label"]}


def ray_data(workload, table, epochs):
    """Plain: `read_parquet` with shuffled files, `map_batches` as tasks (faster here than actors), a local shuffle."""
    import ray

    from pipelines.settings import Ray
    from pipelines.streaming.session import connect

    connect(Ray(address=None, verbose=False))
    ray.data.DataContext.get_current().enable_progress_bars = False
    dataset = ray.data.read_parquet(table, columns=["image", "label"], shuffle="files")
    dataset = dataset.map_batches(augment, fn_args=[workload], batch_size=workload.batch_size)
    for _ in range(epochs):
        for batch in dataset.iter_batches(
            batch_size=workload.batch_size, local_shuffle_buffer_size=1000, drop_last=True
        ):
            yield len(batch["label"])


def measure(batches):
    """As `app.bench` does: samples per second after the first batch, and that batch's time since the start."""
    next(batches)
    first, startup = time.perf_counter(), time.time() - psutil.Process().create_time()
    samples, last = 0, first
    for count in batches:
        samples, last = samples + count, time.perf_counter()
    return {"samples_per_second": samples / (last - first), "first_batch_seconds": startup}


if __name__ == "__main__":
    from tests.benchmarks import peers  # by its own name, so that Ray's workers import it and keep its state

    loader, name, table, epochs = sys.argv[1:]
    print(json.dumps(measure(getattr(peers, loader)(WORKLOADS[name], table, int(epochs)))))
