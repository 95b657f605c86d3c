"""The `headrace` script: runs one of the commands in `app/`, whatever the working directory holds."""

import argparse
import runpy
import sys
from importlib.metadata import version
from pathlib import Path

from headrace.errors import suggest
from headrace.imports import application

COMMANDS = {
    "train": "train a model, or resume its run",
    "describe": "show a table, how well it mixes, its bad rows, and any step of it or of a run",
    "evaluate": "score a saved model",
    "predict": "run a saved model over a table, and write parquet",
    "bench": "time the pipeline and the model apart, and say which sets the pace",
    "snapshot": "resize or tokenise a table once, for faster epochs",
    "pack": "turn media folders, WebDataset, COCO, VOC, YOLO, CSV or JSON Lines into parquet",
    "tune": "search over any settings",
    "cache": "list and prune the disk caches and the snapshots",
    "cluster": "start a Ray cluster of several nodes on this machine",
}


def main() -> None:
    listed = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="headrace",
        usage="headrace COMMAND [key=value ...]",
        description=f"Train PyTorch models straight from partitioned parquet.\n\ncommands:\n{listed}",
        epilog="`headrace COMMAND --help` explains a command, and `headrace train --cfg` lists every setting.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="print the installed version and exit")
    parser.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    chosen = parser.parse_args(sys.argv[1:2])
    if chosen.version:
        print(version("headrace"))
    elif chosen.command is None:
        parser.print_help()
    elif chosen.command not in COMMANDS:
        parser.error(f"there is no command {chosen.command}. {suggest(chosen.command, COMMANDS)}")
    else:  # as `python -m app.COMMAND`, which also finds the user's modules in the working directory
        if str(Path.cwd()) not in sys.path:
            sys.path.insert(0, str(Path.cwd()))
        application.claim_names()
        del sys.argv[1]
        runpy.run_module(f"app.{chosen.command}", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
