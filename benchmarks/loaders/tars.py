"""The table as WebDataset's tar files, which DALI reads too."""

import io
import tarfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.loaders.common import files, files_in, records


def _write(case, number, file):
    with tarfile.open(f"{case.copy}/{number}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
        for row, (data, label) in enumerate(records(case, file)):
            for suffix, content in (("data", data), ("label", label.to_bytes(8, "little"))):
                member = tarfile.TarInfo(f"{number}_{row}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def convert(case):
    with ProcessPoolExecutor(case.workers) as pool:
        list(pool.map(partial(_write, case), range(len(files(case))), files(case)))


def shards(case):
    return files_in(case.copy, ".tar")
