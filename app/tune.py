"""Searches over any settings on Ray Tune, stops poor trials early, and prints the best overrides.

python -m app.tune data.path=/lake/photos data.val_fraction=0.1 augment=none,imagenet optimizer.lr=1e-3,3e-3
python -m app.tune tune.search=bayes tune.trials=20 'optimizer.lr=tag(log,interval(1e-4,1e-1))'
"""

import os
import shlex
from functools import partial
from pathlib import Path
from typing import Any

from app import command, sweeps
from app.settings import Settings
from pipelines.core.errors import HeadraceError
from train.run_dir import RunDir


def _space(typed: command.Typed) -> dict[str, Any]:
    from train.tuning import Interval

    space: dict[str, Any] = {}
    for key, sweep in typed.swept.items():
        if sweep.is_interval_sweep():
            value: Any = sweep.value()
            space[key] = Interval(value.start, value.end, log="log" in value.tags)
        else:
            space[key] = sweeps.choices(key, sweep)
    return space


def _compose(typed: command.Typed, folder: str, values: dict[str, Any]) -> Settings:
    """Runs in a trial's process too, which has another working directory."""
    os.chdir(folder)
    return typed.settings(sweeps.as_overrides(values))


def main(typed: command.Typed) -> None:
    if not typed.swept:
        raise HeadraceError(
            "Give something to search over, such as optimizer.lr=1e-3,1e-2 or 'optimizer.lr=interval(0,1)'."
        )
    from train.tuning import search

    settings = typed.settings()
    run = RunDir(settings)
    compose = partial(_compose, typed._replace(swept={}), str(Path.cwd()))
    result = search(settings, settings.tune, run, _space(typed), compose)
    best = result["best"]
    overrides = sweeps.as_overrides(best["values"])
    run.write_json("result.json", result | {"best_overrides": overrides})
    print(
        f"Best of {len(result['trials'])} trials: validation {result['metric']} {best['score']:.4f}, in {best['dir']}"
    )
    print(f"Best overrides: {shlex.join(overrides)}")


if __name__ == "__main__":
    command.run_typed(main, __doc__)
