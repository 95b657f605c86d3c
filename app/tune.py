"""Searches over any settings on Ray Tune, stops poor trials early, and prints the best overrides.

headrace tune data.path=/lake/photos data.val_fraction=0.1 augment=none,imagenet optimizer.lr=1e-3,3e-3
headrace tune tune.search=bayes tune.trials=20 'optimizer.lr=tag(log,interval(1e-4,1e-1))'
"""

import os
import shlex
from functools import partial
from pathlib import Path
from typing import Any

from app import command
from headrace.config.command_settings import Settings
from headrace.errors import HeadraceError
from train.state.run_dir import RunDir


def _as_overrides(values: dict[str, Any]) -> list[str]:
    return [f"{key}={value:.6g}" if isinstance(value, float) else f"{key}={value}" for key, value in values.items()]


def _compose(command_line: command.CommandLine, folder: str, values: dict[str, Any]) -> Settings:
    """Composes a trial's settings from `folder`, the driver's working directory; a trial's process has another."""
    os.chdir(folder)
    return command_line.settings(_as_overrides(values))


def main(typed: command.CommandLine) -> None:
    if not typed.swept:
        raise HeadraceError(
            "Give something to search over, such as optimizer.lr=1e-3,1e-2 or 'optimizer.lr=interval(0,1)'."
        )
    from train.workflows.tune import Interval, search

    settings = typed.settings()
    if settings.engine != "ray":
        raise HeadraceError(
            "A search runs on Ray Tune, so it needs engine=ray. Or try each value with `headrace train -m`."
        )
    space: dict[str, Any] = {}
    for key, sweep in typed.swept.items():
        if sweep.is_interval_sweep():
            space[key] = Interval(sweep.value().start, sweep.value().end, log="log" in sweep.value().tags)
        else:
            space[key] = typed.choices(key)
    run = RunDir(settings)
    compose = partial(_compose, typed._replace(swept={}), str(Path.cwd()))
    result = search(settings, settings.tune, run, space, compose)
    best = result["best"]
    overrides = _as_overrides(best["values"])
    run.write_json("result.json", result | {"best_overrides": overrides})
    print(
        f"Best of {len(result['trials'])} trials: validation {result['metric']} {best['score']:.4f}, in {best['dir']}"
    )
    print(f"Best overrides: {shlex.join(overrides)}")


if __name__ == "__main__":
    command.run_with_sweeps(main, __doc__)
