"""What the benchmarks share: their arguments, and running something in a process of its own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

SCRATCH = Path(tempfile.gettempdir(), "headrace-bench")
_MARK = "result: "
_LOOK_SECONDS = 2  # a look at memory walks page tables, on the cores under test


class Failure(Exception):
    pass


def parser_with_inputs(description, *, photos=True):
    parser = argparse.ArgumentParser(description=description)
    if photos:
        parser.add_argument("--photos", required=True, help="a folder of JPEG photos")
    parser.add_argument("--scratch", type=Path, default=SCRATCH, help="keeps the tables")
    return parser


def run(*arguments):
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{arguments} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def bench(*overrides):
    with tempfile.TemporaryDirectory() as folder:
        run("app.bench", f"run.dir={folder}", "bench.model=false", *overrides)
        return json.loads(Path(folder, "result.json").read_text())


def seconds_since_start():
    return time.time() - psutil.Process().create_time()


def family_bytes(process):
    """The sum of the proportional set sizes of a process and its offspring, which counts shared memory once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def answer(result):
    """Gives `ask` its result, and waits to be ended by it."""
    print(f"\n{_MARK}{json.dumps(result)}", flush=True)
    time.sleep(60)


def ask(module, *arguments, python=sys.executable, env=None, seconds=900):
    """Runs a module until it calls `answer`. Adds the peak memory of its processes."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as log, open(log.name, "a") as sink:  # noqa: PTH123
        command = [python, "-m", module, *map(str, arguments)]
        process = psutil.Popen(command, env=os.environ | (env or {}), stdout=sink, stderr=sink)
        deadline, output, peak = time.monotonic() + seconds, "", 0
        try:
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(_LOOK_SECONDS)
                peak, output = max(peak, family_bytes(process)), output + log.read()
                line, ended, _ = output.partition(f"\n{_MARK}")[2].partition("\n")
                if ended:
                    return json.loads(line) | {"peak_bytes": peak}
        finally:
            _end(process)
        output += log.read()
        raise Failure(f"{output}\nNo result in {seconds} s." if time.monotonic() > deadline else output)


def _end(process):
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=3)
