"""What every command shares: arguments, notices, errors without tracebacks, and a clean exit."""

import argparse
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from tqdm import tqdm

from app.config import load_settings
from app.settings import Settings
from pipelines.core.errors import HeadraceError

log = logging.getLogger("headrace")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        tqdm.write(f"{'warning: ' * warning}{record.getMessage()}", stream)
        stream.flush()


def _arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=f"python -m {getattr(sys.modules['__main__'].__spec__, 'name', 'app')}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides; --cfg lists the keys")
    parser.add_argument("--config-dir", "-cd", help="a folder of your own configs and modules")
    parser.add_argument("--config-name", "-cn", default="config", help="a primary config in that folder")
    parser.add_argument("--cfg", "-c", nargs="?", const="job", choices=["job"], help="print the settings and stop")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; --cfg always resolves
    return parser.parse_intermixed_args()


def run(command: Callable[[Settings], None], description: str | None) -> NoReturn:
    arguments = _arguments(description)
    log.addHandler(_AboveTheBar())
    log.setLevel(logging.INFO)
    log.propagate = False
    signal.signal(signal.SIGINT, signal.default_int_handler)  # shells start background jobs with it ignored
    status = 1
    try:
        settings = load_settings(
            arguments.overrides, config_dir=arguments.config_dir, config_name=arguments.config_name
        )
        if arguments.cfg:
            print(settings.as_yaml(), end="")
        else:
            command(settings)
        status = 0
    except HeadraceError as error:
        print(f"error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        status = 128 + signal.SIGINT
    except Exception:
        traceback.print_exc()
    _leave(status)


def _leave(status: int) -> NoReturn:
    """Skips Python's own exit, which would wait for threads that are blocked on Ray or on storage."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdout.flush()
    sys.stderr.flush()
    if "pipelines.streaming.session" in sys.modules:
        from pipelines.streaming import session

        session.end(status)
    os._exit(status)
