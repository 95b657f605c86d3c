"""Spares the tests Hydra's reading and merging of the shipped configs, which would be most of each `load`."""

import pickle
from contextlib import suppress
from functools import cache

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

from tests.support.tables import ROOT

_GROUPS = {path.parent.name for path in ROOT.glob("conf/*/*.yaml")}


@cache
def _merged(choices):
    return pickle.dumps(hydra.compose("config", list(choices)))


def compose(name, overrides):
    """As `hydra.compose`, but each choice of configs is merged once. Hydra then sets the values, in a copy.

    A user's own configs, and every mistake, go the whole way through Hydra.
    """
    with suppress(Exception):
        parsed = OverridesParser.create().parse_overrides(overrides)
        is_unusual = any(own.is_hydra_override() or own.is_sweep_override() or own.package for own in parsed)
        if name == "config" and not is_unusual:
            choices = [own for own in parsed if own.key_or_group in _GROUPS and not isinstance(own.value(), dict)]
            config = pickle.loads(_merged(tuple(own.input_line for own in choices)))
            ConfigLoaderImpl._apply_overrides_to_config([own for own in parsed if own not in choices], config)
            return config
    return hydra.compose(name, overrides)
