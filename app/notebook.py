"""The commands as functions, and pictures of what they find, for notebooks."""

from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from headrace.batching.stage_times import StageTimes
from headrace.config.compose import load_settings
from headrace.config.extras import require
from headrace.imports import application
from headrace.pipeline.describe import describe as describe_table
from headrace.pipeline.load import load
from headrace.pipeline.pictures import picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def describe(*overrides: str) -> None:
    """Prints the summary of a table that `headrace describe` prints."""
    print(*describe_table(load_settings(overrides)), sep="\n")


def train(*overrides: str) -> StageTimes | None:
    """Trains as `headrace train` does. Returns where the pool's time went, or None if nothing was left to train."""
    application.claim_names()
    from app.command import show_notices
    from app.train import main

    show_notices()
    return main(load_settings(overrides))


def show_batch(step: int, *overrides: str) -> Image.Image:
    """Draws the global batch of a step as a contact sheet."""
    pipe = load(*overrides)
    return picture(pipe, pipe.batch(step))


def show_epochs(epochs: int, *overrides: str) -> Image.Image:
    """Draws the table's first row as each of the first `epochs` epochs augments it."""
    pipe = load(*overrides, "shuffle.enabled=false", "loader.batch_size=1")
    batches = [pipe.batch(epoch * pipe.steps_per_epoch) for epoch in range(epochs)]
    return picture(pipe, {name: np.concatenate([b[name] for b in batches]) for name in batches[0]})


def show_mixing(*overrides: str, steps: int = 100) -> "Figure":
    """Plots how well the labels mix: a column for each of the first `steps` batches, and a colour for each label."""
    pipe, figure = load(*overrides), _figure()
    labels = np.stack([pipe.batch(step)["label"] for step in range(min(steps, pipe.steps_per_epoch))], axis=1)
    axes = figure.add_subplot(xlabel="step", ylabel="samples, sorted by label", yticks=[])
    axes.imshow(np.sort(labels, axis=0), cmap="tab20", aspect="auto", interpolation="nearest")
    return figure


def show_time(stage_times: StageTimes) -> "Figure":
    """Plots the time that an actor spends on each stage of a step."""
    figure = _figure()
    axes = figure.add_subplot(xlabel="an actor's milliseconds for a step")
    axes.barh(list(stage_times.seconds), [1000 * seconds for seconds in stage_times.seconds.values()])
    axes.invert_yaxis()
    return figure


def _figure() -> "Figure":
    require("matplotlib", "This picture")
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(8, 2.5), layout="constrained")
    pyplot.close(figure)  # or a notebook would show it twice
    return figure
