"""Every check of the frameworks that needs two ranks, for one launch by torchrun. Its argument holds the tables."""

import sys
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from accelerate import DataLoaderConfiguration
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import headrace
from headrace import HeadraceError
from tests.support import changed_epochs
from tests.support.frameworks import CHECKS, ROWS, Model, Module, load, loaders, new_accelerator, new_trainer


def rows_of(batches):
    return [batch["row_id"].tolist() for batch in batches]


def unsharded(pipe):
    return rows_of(pipe.loader(workers=1, world_size=1))


def check_accelerates_model_parallel_ranks_get_the_same_rows(tables):
    """Accelerate makes a mesh of a `parallelism_config` only on GPUs."""
    for name in ("tp", "cp"):
        pipe, accelerator = load(tables, "token_labels"), new_accelerator()
        accelerator.state.device_mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(name,))
        assert rows_of(accelerator.prepare(pipe.loader(workers=1))) == unsharded(pipe)


def check_lightnings_model_parallel_ranks_get_the_same_rows(tables):
    class Parallel(Module):
        def configure_model(self):
            self.seen = []

        def on_train_batch_start(self, batch, _):
            self.seen.append(batch)

    pipe = load(tables, "classes")
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    new_trainer(2, strategy=strategy, max_epochs=1).fit(module := Parallel("classes"), *loaders(pipe))
    assert rows_of(module.seen) == unsharded(pipe)


def model_parallel_fabric(**sizes):
    def parallelize(model, mesh):
        return fully_shard(model, mesh=mesh["data_parallel"])

    strategy = lightning.fabric.strategies.ModelParallelStrategy(parallelize, **sizes)
    (fabric := lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)).launch()
    return fabric


def check_fabrics_model_parallel_ranks_get_the_same_rows(tables):
    pipe, fabric = load(tables, "classes"), model_parallel_fabric(data_parallel_size=1, tensor_parallel_size=2)
    assert rows_of(fabric.setup_dataloaders(pipe.loader(workers=1))) == unsharded(pipe)


def check_fabrics_sharded_checkpoint_is_refused_the_loader_but_takes_its_state(tables):
    fabric = model_parallel_fabric(data_parallel_size=2, tensor_parallel_size=1)
    model, loader = fabric.setup(Model("classes")), fabric.setup_dataloaders(load(tables, "classes").loader(workers=1))
    with pytest.raises(HeadraceError, match="sharded checkpoint"):
        fabric.save("sharded", {"model": model, "loader": loader})
    next(batches := iter(loader))
    fabric.save("sharded", {"model": model, "loader": loader.state_dict()})
    rest = rows_of(batches)
    loader.load_state_dict(fabric.load("sharded", {"model": model}, weights_only=True)["loader"])
    assert rows_of(loader) == rest


def check_a_schedule_from_the_length_before_prepare_is_refused_if_it_would_end_too_soon(tables):
    def last_rate(length_of, **options):
        accelerator, pipe = new_accelerator(**options), load(tables, "classes")
        loader, optimizer = pipe.loader(workers=1), torch.optim.SGD([torch.ones(1, requires_grad=True)], 1)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 2 * length_of(loader))
        optimizer, loader, scheduler = accelerator.prepare(optimizer, loader, scheduler)
        for _ in loader:
            optimizer.step()
            scheduler.step()
        return scheduler.get_last_lr()[0]

    with pytest.raises(HeadraceError, match="would end too soon"):
        last_rate(len)
    assert last_rate(lambda loader: loader.pipe.steps_per_epoch * 2) == pytest.approx(0.5)
    assert last_rate(len, dataloader_config=DataLoaderConfiguration(split_batches=True)) == pytest.approx(0.5)


def check_accelerate_is_refused_batches_that_it_could_not_gather(tables):
    paths = [f"data.{split}={tables}/classes/{split}.parquet" for split in ("path", "val_path")]
    steps = [lambda batch: batch | {"valid": batch["row_id"] % 4 > 0}]
    pipe = headrace.load(*paths, "task=raw", "data.keep=[label]", "loader.batch_size=8", batch_steps=steps).validation
    accelerator = new_accelerator()
    with pytest.raises(HeadraceError, match="only equal batches"):
        list(accelerator.prepare(pipe.loader(workers=1)))
    padded = accelerator.prepare(pipe.loader(workers=1, pad=True))
    gathered = [accelerator.gather_for_metrics((batch["row_id"], batch["valid"])) for batch in padded]
    assert [n for ids, valid in gathered for n in ids[valid].tolist()] == [n for n in range(21) if n % 4]


def check_accelerate_gathers_each_row_of_every_bucket_once(tables):
    paths = [f"data.{split}={tables}/classes/{split}.parquet" for split in ("path", "val_path")]
    typed = ["task=raw", "data.keep=[label]", "buckets.by=label = 0", "buckets.batch_size=[8,4]"]
    accelerator = new_accelerator()
    loader = accelerator.prepare(headrace.load(*paths, *typed).validation.loader(workers=1))
    assert sorted(n for batch in loader for n in accelerator.gather_for_metrics(batch["row_id"]).tolist()) == [
        *range(21)
    ]


def check_lightning_and_the_trainer_go_on_without_deleted_rows(_):
    def on_rank_0(act):
        distributed.barrier()
        if not distributed.get_rank():
            act()
        distributed.barrier()

    def joined(batches):
        distributed.all_gather_object(both := [None, None], batches)
        return [first + second for first, second in zip(*both, strict=True)]

    on_rank_0(changed_epochs.Lake)
    lake = changed_epochs.Lake()
    changed_epochs.fit(lake.load(), "fitted", ranks=2)
    changed_epochs.train(lake.load(), "trained")
    gone = changed_epochs.ids_of(changed_epochs.plain_loop(lake.load()))[8:13]  # so each last step has 3 rows
    on_rank_0(partial(lake.delete, gone))
    pipe, state = lake.load(), changed_epochs.trainer_state("trained/checkpoint-2")
    expected = [ids for _, ids in changed_epochs.plain_loop(pipe, state)]
    assert joined([ids for _, ids in changed_epochs.fit(pipe, None, "fitted/step=2.ckpt", ranks=2).steps]) == expected
    assert joined(changed_epochs.train(pipe, "resumed", "trained/checkpoint-2").model.batches) == expected


def main(tables):
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    checks = [partial(check, tables, kind, rank, 2) for check in CHECKS for kind in ROWS]
    checks += [partial(check, tables) for name, check in globals().items() if name.startswith("check_")]
    for check in checks:
        check()
        distributed.barrier()
    print(f"rank {rank} passed {len(checks)} checks", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
