"""Shows progress as a bar on a terminal, and as timestamped lines anywhere else, such as in a job's log."""

import sys
from datetime import datetime
from typing import Any

from tqdm import tqdm

_BAR_SECONDS, _LINE_SECONDS = 0.2, 15


class _Lines(tqdm):
    _shown: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.n != self._shown:
            self._shown = self.n
            print(datetime.now().astimezone().isoformat(timespec="seconds"), self, file=sys.stderr, flush=True)

    def clear(self, nolock: bool = False) -> None:
        """A line stays."""

    def close(self) -> None:
        if self._shown is not None and not self.disable:
            self.display()
        super().close()


def bar(total: int, *, initial: int = 0, unit: str = "step", quiet_seconds: float = 0) -> tqdm:
    """Nothing is shown of work that is over within `quiet_seconds`."""
    on_terminal = sys.stderr.isatty()
    drawn = "|{bar}| " if on_terminal else ""
    return (tqdm if on_terminal else _Lines)(
        total=total,
        initial=initial,
        bar_format=unit + " {n_fmt}/{total_fmt} " + drawn + "{elapsed}<{remaining}{postfix}",
        mininterval=_BAR_SECONDS if on_terminal else _LINE_SECONDS,
        maxinterval=_LINE_SECONDS,
        miniters=0,
        smoothing=0.1,
        dynamic_ncols=on_terminal,
        delay=quiet_seconds,
        leave=on_terminal,
    )
