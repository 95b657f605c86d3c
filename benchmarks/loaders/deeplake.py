"""Deep Lake, from its own format, through a DataLoader."""

from functools import partial

import deeplake
from torch.utils.data import DataLoader

from benchmarks.loaders.common import epochs, files, make_tensors, records, worker_options


def convert(case):
    copy = deeplake.create(f"{case.copy}/lake")
    copy.add_column(case.columns[0], deeplake.types.Bytes())
    copy.add_column("label", deeplake.types.Int64())
    for file in files(case):
        copy.append(dict(zip(case.columns, map(list, zip(*records(case, file), strict=True)), strict=True)))
        copy.commit()


def batches(case, rank):
    rows = deeplake.open_read_only(f"{case.copy}/lake").pytorch()
    options = {"collate_fn": partial(make_tensors, case), "shuffle": True, "drop_last": True}
    return epochs(DataLoader(rows, case.batch_size, **options, **worker_options(case)))
