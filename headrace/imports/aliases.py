"""Keeps the released import paths, names and `_target_`s working. Each gives the very object that has the new name."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeVar

Named = TypeVar("Named", bound=Callable[..., Any])

# A released package, and the packages in which its modules are now, under the same names.
_PACKAGES = {
    "pipelines.core": "headrace.order",
    "pipelines.images": "headrace.images headrace.images.codecs",
    "pipelines.lake": "headrace.lake",
    "pipelines.packing": "headrace.convert",
    "pipelines.snapshot": "headrace.snapshot",
    "pipelines.streaming": "pipelines.cluster pipelines.store pipelines.stream",
    "pipelines.tasks": "headrace.tasks",
    "train.tasks": "train.objectives",
}
# Any other released module: the modules that now hold its contents, then each name that changed, as old=new.
_MODULES = {
    "app.command": "app.command Typed=CommandLine run_typed=run_with_sweeps",
    "app.config": "headrace.config.compose headrace.pipeline.load",
    "app.overrides": "headrace.config.overrides",
    "app.settings": "headrace.config.command_settings",
    "pipelines.audit": "headrace.pipeline.row_check",
    "pipelines.buffers": "headrace.samples.buffers",
    "pipelines.build": "headrace.pipeline.pipeline headrace.pipeline.splits headrace.pipeline.recipe",
    "pipelines.core.cache": "headrace.lake.group_cache",
    "pipelines.core.clock": "headrace.samples.stage_clock",
    "pipelines.core.errors": "headrace.errors",
    "pipelines.core.labels": "headrace.lake.labels",
    "pipelines.core.ledger": "headrace.batching.bad_rows Ledger=BadRowLog Fault=BadRowRecord",
    "pipelines.core.owners": "pipelines.store.owners share_out=assign_owners",
    "pipelines.core.shelf": "pipelines.stream.rank_queues Shelf=RankQueues Gone=BlockGone",
    "pipelines.core.tickets": "headrace.order.tickets Course=StepRange",
    "pipelines.core.tour": "headrace.order.access_order Tour=AccessOrder",
    "pipelines.core.windows": "headrace.order.windows hands=split_into_runs",
    "pipelines.crashes": "headrace.batching.crash_isolation make_carefully=make_isolated "
    "check_static_steps=check_static_transforms",
    "pipelines.describe": "headrace.pipeline.describe",
    "pipelines.extras": "headrace.config.extras",
    "pipelines.fill": "headrace.batching.builder Step=BuiltBatch Filler=BatchBuilder",
    "pipelines.global_random": "headrace.samples.global_random",
    "pipelines.images.augment": "headrace.images.augment Drawn=DrawnViews",
    "pipelines.images.cells": "headrace.images.cells Cells=CellReader",
    "pipelines.images.column": "headrace.images.evaluation headrace.images.column",
    "pipelines.images.decode": "headrace.images.codecs.decode Picture=StoredImage",
    "pipelines.images.deferred": "headrace.images.device_decode",
    "pipelines.images.general": "headrace.images.adapters headrace.images.per_image "
    "General=PerImageTransforms Step=Transform",
    "pipelines.images.objects": "headrace.images.boxes Objects=Boxes",
    "pipelines.images.ops": "headrace.images.ops Misfit=TransformError",
    "pipelines.images.recognise": "headrace.images.libraries.registry "
    "headrace.images.libraries.albumentations headrace.images.fast_path headrace.images.normalize "
    "split_device_step=split_off_normalize",
    "pipelines.images.sheet": "headrace.images.contact_sheet",
    "pipelines.images.static": "headrace.images.static refuse_random_steps=refuse_random_transforms",
    "pipelines.kept": "headrace.samples.kept_columns",
    "pipelines.lake.delta": "headrace.lake.delta headrace.lake.delta_files",
    "pipelines.lake.storage": "headrace.lake.storage shown=redact_url",
    "pipelines.lake.survey": "headrace.lake.indexing Survey=IndexedTable survey=index_table",
    "pipelines.memory": "headrace.lake.cache_size",
    "pipelines.packing.settings": "headrace.config.command_settings",
    "pipelines.pipeline": "headrace.pipeline.pipeline",
    "pipelines.rows": "headrace.samples.rows",
    "pipelines.settings": "headrace.config.pipeline_settings",
    "pipelines.streaming.background": "headrace.background",
    "pipelines.streaming.chores": "headrace.engine run_chores=run_table_job",
    "pipelines.streaming.delivery": "pipelines.stream.delivery headrace.batching.stalls plain=unwrapped",
    "pipelines.streaming.dispatcher": "pipelines.stream.dispatcher Lease=StreamHandle Breakage=StreamFailure",
    "pipelines.streaming.measure": "headrace.pipeline.measure",
    "pipelines.streaming.monitor": "pipelines.cluster.monitor count_faults=count_bad_rows",
    "pipelines.streaming.placement": "pipelines.cluster.placement place=plan_placement "
    "beside_others=unreserved_if_busy",
    "pipelines.streaming.pool": "pipelines.stream.pool FillTicket=BuildTicket FillSamples=BuildSamples",
    "pipelines.streaming.preflight": "pipelines.cluster.preflight Needs=Requirements code_here=code_versions "
    "of_pool=pool_requirements",
    "pipelines.streaming.session": "pipelines.cluster.session quieten=silence_progress",
    "pipelines.streaming.stream": "pipelines.stream.actor Order=StreamSpec Hold=StartupThrottle dataset=ticket_dataset",
    "pipelines.streaming.ticket_size": "headrace.batching.ticket_size",
    "pipelines.tables": "headrace.samples.tables",
    "pipelines.targets": "headrace.config.targets",
    "pipelines.tasks.base": "headrace.samples.base",
    "pipelines.tasks.labels": "headrace.samples.label_column",
    "pipelines.tasks.tokens": "headrace.text.column",
    "pipelines.verdict": "headrace.batching.stage_times Account=StageTimes",
    "train.backend": "train.launch.backend",
    "train.boards": "train.rank.dashboards Boards=Dashboards",
    "train.ceiling": "train.workflows.model_speed",
    "train.checkpoints": "train.state.checkpoints",
    "train.device": "headrace.loader.device",
    "train.evaluation": "train.workflows.evaluate",
    "train.events": "train.events Paced=PoolTimed Stop=StopRequested",
    "train.hosts": "train.launch.hosts",
    "train.images": "headrace.loader.images",
    "train.imports": "train.torch_import",
    "train.job": "train.workflows.fit train.workflows.objective train.workflows.results Watch=OnEvent",
    "train.launch": "train.launch.supervisor train.launch.outcomes launch=launch RankError=RankError "
    "WHOLE_CLUSTER=WHOLE_CLUSTER "
    "Allotment=ClusterShare Watch=OnEvent",
    "train.learner": "train.rank.learner",
    "train.loop": "train.rank.loop train.rank.memory Tell=OnEvent",
    "train.pulse": "train.launch.heartbeat train.launch.watchdog Pulse=Heartbeat Heart=HeartbeatSender",
    "train.rank_group": "train.launch.rank_group",
    "train.ranks": "train.launch.ranks",
    "train.resume": "train.state.resume course_left=steps_left",
    "train.run_dir": "train.state.run_dir",
    "train.settings": "headrace.config.training_settings",
    "train.termination": "train.launch.termination",
    "train.tuning": "train.workflows.tune",
    "train.updates": "train.rank.updates",
    "train.weights": "train.rank.weights",
}


def _look_up(module: str) -> tuple[list[str], dict[str, str]]:
    """The modules that hold a released module's contents, and its changed names. Both are empty for any other."""
    if module in _MODULES:
        words = _MODULES[module].split()
        return [word for word in words if "=" not in word], dict(word.split("=") for word in words if "=" in word)
    package, _, last = module.rpartition(".")
    return [f"{home}.{last}" for home in _PACKAGES.get(package, "").split() if find_spec(f"{home}.{last}")], {}


class AliasFinder:
    """Imports a released module path. It is asked last, so a module that exists under that path always wins."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_known = name in _PACKAGES or _look_up(name)[0]
        return ModuleSpec(name, cls, is_package=name in _PACKAGES) if is_known else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """Python's default, an empty module, will do."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        names, renamed = _look_up(module.__name__)
        homes = [import_module(name) for name in names]
        if len(homes) == 1 and not renamed:
            sys.modules[module.__name__] = homes[0]  # an import returns whatever it finds here afterwards
            return
        contents = {name: value for home in homes for name, value in vars(home).items() if not name.startswith("__")}
        vars(module).update(contents | {old: contents[new] for old, new in renamed.items()})
