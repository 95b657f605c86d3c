"""What every command shares: arguments, notices, errors without tracebacks, and a clean exit."""

import argparse
import itertools
import logging
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from hydra.core.override_parser.types import Glob
from tqdm import tqdm

from headrace.config.command_settings import Settings
from headrace.config.compose import load_settings
from headrace.config.overrides import parse
from headrace.errors import HeadraceError, cure_for, last_line, safe_to_show
from headrace.local import launcher
from train.launch.termination import Terminated
from train.state.run_dir import RunDir

log = logging.getLogger("headrace")


class _AboveBarHandler(logging.Handler):
    """Prints log records above the progress bar: warnings to stderr, and the rest to stdout."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream, prefix = (sys.stderr, "warning: ") if is_warning else (sys.stdout, "")
        tqdm.write(f"{prefix}{record.getMessage()}", stream)
        stream.flush()


def show_notices() -> None:
    """Prints Headrace's log, from INFO up, without breaking a progress bar."""
    log.handlers = [_AboveBarHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False


class CommandLine(NamedTuple):
    """A command's arguments, with the overrides that sweep over values kept apart from the fixed ones."""

    fixed: list[str]
    swept: dict[str, Any]  # Hydra's parsed overrides, by key
    config_dir: str | None
    config_name: str

    def settings(self, more: Sequence[str] = ()) -> Settings:
        """Composes the settings from the fixed overrides, followed by `more`."""
        return load_settings([*self.fixed, *more], config_dir=self.config_dir, config_name=self.config_name)

    def choices(self, key: str) -> list[str]:
        """Returns each value of a sweep as it would be typed. Raises if the sweep does not list its values."""
        sweep = self.swept[key]
        if not sweep.is_discrete_sweep() or isinstance(sweep.value(), Glob):
            raise HeadraceError(f"{key} must list its values, as a,b or range(a,b), to be tried one by one.")
        return list(sweep.sweep_string_iterator())


def _command_name() -> str:
    return getattr(sys.modules["__main__"].__spec__, "name", "app").rpartition(".")[2]


def _parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=f"headrace {_command_name()}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides; --cfg lists the keys")
    parser.add_argument("--config-dir", "-cd", help="a folder of your own configs and modules")
    parser.add_argument("--config-name", "-cn", default="config", help="a primary config in that folder")
    parser.add_argument("--multirun", "-m", action="store_true", help="run once for each combination of key=a,b")
    parser.add_argument("--cfg", "-c", nargs="?", const="job", choices=["job"], help="print the settings and stop")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; --cfg always resolves
    return parser.parse_intermixed_args()


def run(command: Callable[[Settings], object], description: str | None, *, has_ranks: bool = False) -> NoReturn:
    """Calls `command` with the command line's settings, and exits. `description` is the text of `--help`.

    With `--multirun`, it instead starts the command again for each combination of the swept values.
    Under torchrun, only rank 0 calls it. If the command `has_ranks`, the other processes are its other ranks.
    """
    arguments = _parse_arguments(description)
    if arguments.multirun:
        _run(_run_each_combination, arguments, sweeping=True)
    _run(lambda command_line: _as_this_rank(command, command_line.settings(), has_ranks), arguments, sweeping=False)


def _as_this_rank(command: Callable[[Settings], object], settings: Settings, has_ranks: bool) -> None:
    world = launcher.torch_world()
    if has_ranks and (sign := launcher.sign_of_more_than(world.size)):
        raise HeadraceError(
            f"{sign} says that a launcher such as mpirun or srun started several copies of this command, and each "
            "would do all of the work. Have it start torchrun, as cluster/slurm.sbatch does, or just one copy."
        )
    if world.size > 1 and settings.engine != "local":
        raise HeadraceError(
            f"A launcher such as torchrun started {world.size} ranks, but Ray starts its own. Set engine=local."
        )
    if world.size > 1 and has_ranks:
        from train.launch import local

        if world.rank:
            local.follow()
        else:
            with local.leading():
                command(settings)
    elif world.rank == 0:
        command(settings)


def run_with_sweeps(command: Callable[[CommandLine], None], description: str | None) -> NoReturn:
    """Calls a command that makes its own use of sweeps with the whole `CommandLine`, and exits."""
    _run(command, _parse_arguments(description), sweeping=True)


def _run_each_combination(command_line: CommandLine) -> None:
    """Runs the combinations one after another, each in its own process and a numbered folder under `run.dir`."""
    if launcher.torch_world().size > 1:
        raise HeadraceError("--multirun does not work under torchrun. Start it without, and set scale.workers.")
    choices = [[f"{key}={value}" for value in command_line.choices(key)] for key in command_line.swept]
    combinations = list(itertools.product(*choices))
    # Composing checks every combination before the first one starts.
    composed = [command_line.settings(overrides) for overrides in combinations]
    parent = RunDir(composed[0]).url
    flags = ["--config-name", command_line.config_name]
    if command_line.config_dir:
        flags += ["--config-dir", command_line.config_dir]
    failed = []
    for number, (overrides, settings) in enumerate(zip(combinations, composed, strict=True)):
        label = " ".join(overrides)
        log.info(f"Run {number + 1} of {len(combinations)}: {label}")
        folder = f"run.dir={settings.run.dir or parent}/{number}"
        argv = [sys.executable, "-m", "headrace", _command_name(), *flags, *command_line.fixed, *overrides, folder]
        with subprocess.Popen(argv) as process:
            try:
                if process.wait() != 0:
                    failed.append(label)
            except KeyboardInterrupt:
                process.terminate()  # Ctrl-C may have reached it too, and a second one would cost its checkpoint
                with suppress(KeyboardInterrupt):
                    process.wait()
                if process.poll() is None:
                    process.send_signal(signal.SIGINT)
                raise
    if failed:
        raise HeadraceError(f"{len(failed)} of {len(combinations)} runs failed: {'; '.join(failed)}")


def _run(command: Callable[[CommandLine], object], arguments: argparse.Namespace, *, sweeping: bool) -> NoReturn:
    """Runs the command, or prints the settings for `--cfg`, and turns the outcome into a message and an exit status."""
    show_notices()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # shells start background jobs with it ignored
    status = 1
    try:
        command_line = CommandLine([], {}, arguments.config_dir, arguments.config_name)
        for override in arguments.overrides:
            key, _, value = override.partition("=")
            if sweeping and (parsed := parse(key, value)) and parsed.is_sweep_override():
                command_line.swept[key] = parsed
            else:
                command_line.fixed.append(override)
        if arguments.cfg:
            print(command_line.settings().as_yaml(), end="")
        else:
            command(command_line)
        status = 0
    except Terminated as notice:
        print(notice, file=sys.stderr)
        status = 128 + signal.SIGTERM
    except HeadraceError as error:
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt as notice:
        print(str(notice) or "Interrupted.", file=sys.stderr)
        status = 128 + signal.SIGINT
    except SystemExit as request:  # Ray turns SIGTERM into this
        status = request.code if isinstance(request.code, int) else 1
    except Exception as error:
        ray = sys.modules.get("ray.exceptions")  # a command that needs no Ray never imports it
        if ray and isinstance(error, ray.ActorUnavailableError | ray.ActorDiedError | ray.LocalRayletDiedError):
            print(f"error: Ray has lost a process on the driver's node, or has stopped: {error}", file=sys.stderr)
        elif cure_for(error):
            print(f"error: {safe_to_show(last_line(error))}.{cure_for(error)}", file=sys.stderr)
        else:
            print(safe_to_show(traceback.format_exc()), end="", file=sys.stderr)
    _exit_now(status)


def _exit_now(status: int) -> NoReturn:
    """Ends any Ray session and exits. Python's own exit would wait for threads that are blocked on Ray or storage."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdout.flush()
    sys.stderr.flush()
    if session := sys.modules.get("pipelines.cluster.session"):
        session.end(status)
    os._exit(status)
