"""The settings of every command together. The defaults live in `conf/`."""

from pydantic import NonNegativeInt

from pipelines.packing.settings import Pack
from pipelines.settings import Location, Section
from train.settings import RunSettings, Tune


class Describe(Section):
    step: NonNegativeInt | None
    picture: Location | None
    scan: bool


class Settings(RunSettings):
    describe: Describe
    pack: Pack
    tune: Tune
