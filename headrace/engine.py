"""Makes the engine that the settings name, from the sections that it needs.

`engine=local` is `headrace.local`. `engine=ray` is the `pipelines` package. That imports this library, so the library
knows it only by name, and loads it, and with it Ray, when such an engine is first made.
"""

from hashlib import sha256
from typing import Any

from headrace.batching.engine import Engine
from headrace.config.pipeline_settings import TAKE_OBJECTS, PipelineSettings
from headrace.config.targets import user_modules
from headrace.imports import application
from headrace.lake.storage import Storage
from headrace.local.engine import LocalEngine
from headrace.local.row_cache import StoreOptions


def make_engine(settings: PipelineSettings, storage: Storage) -> Engine:
    return local_engine(settings, storage) if settings.engine == "local" else ray_engine(settings, storage)


def local_engine(settings: PipelineSettings, storage: Storage) -> LocalEngine:
    """This machine's engine, on which `pipe.loader()` runs whatever `engine` says."""
    key = sha256(repr([settings.seed, settings.shuffle, settings.sampling, settings.data]).encode()).hexdigest()
    store = StoreOptions(storage, settings.cache.memory_bytes, read_ahead=settings.loader.read_ahead, key=key)
    return LocalEngine(loader=settings.loader, store=store)


def ray_engine(settings: PipelineSettings, storage: Storage) -> Any:
    """A `pipelines.ray_engine.RayEngine`. It connects to Ray only when it is given work."""
    run_by_pool = [settings.task.samples, settings.snapshot.steps, *(getattr(settings, key) for key in TAKE_OBJECTS)]
    return application.load("pipelines.ray_engine").RayEngine(
        cluster=settings.ray,
        loader=settings.loader,
        storage=storage,
        memory_bytes=settings.cache.memory_bytes,
        modules=frozenset(user_modules(settings.model_dump(by_alias=True)) if settings.ray.address else ()),
        pool_modules=frozenset(user_modules(run_by_pool)),
    )
