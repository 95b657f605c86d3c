"""Fuzzes each build of the kernel with libFuzzer, under AddressSanitizer and UBSan. It needs clang: see `make fuzz`.

The corpus, and any input that fails, are kept in build/fuzz.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np

from headrace.kernel import build
from tests.support.jpegs import KINDS, random_jpeg
from tests.support.tables import ROOT

_SANITISED = ["-g", "-O2", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
_LONGEST_INPUT = 8192


def start(variant, folder, seconds):
    program, stages = folder / variant, build.SOURCES.glob("*.c")
    flags = [*build.FLAGS, *build.VARIANTS[variant], *_SANITISED, "-DHEADRACE_EXACT_BUFFERS", f"-I{build.SOURCES}"]
    subprocess.run(["clang", *flags, Path(__file__).with_name("fuzz_jpeg.c"), *stages, "-o", program], check=True)
    limits = [f"-max_total_time={seconds}", f"-max_len={_LONGEST_INPUT}", "-timeout=20"]
    with (folder / f"{variant}.log").open("w") as log:
        return subprocess.Popen([program, "corpus", *limits], cwd=folder, stderr=log)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=1200)
    seconds, folder, rng = parser.parse_args().seconds, ROOT / "build" / "fuzz", np.random.default_rng(0)
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    seeds = [*(random_jpeg(rng, 120) for _ in range(600)), *(data for data, _ in KINDS.values())]
    seeds += [rng.integers(0, 5, 300, np.uint8).tobytes() for _ in range(10)]  # rows of a PNG
    for number, seed in enumerate(seeds):
        if len(seed) <= _LONGEST_INPUT:
            (folder / "corpus" / f"seed-{number}").write_bytes(seed)
    runs = {variant: start(variant, folder, seconds) for variant in build.VARIANTS}
    for variant, run in runs.items():
        shown_lines = 60 if run.wait() else 2
        print(f"{variant}:", *(folder / f"{variant}.log").read_text().splitlines()[-shown_lines:], sep="\n  ")
    return any(run.returncode for run in runs.values())


if __name__ == "__main__":
    sys.exit(main())
