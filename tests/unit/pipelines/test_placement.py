"""Where things go on clusters that no test machine has."""

import pytest

from headrace.config.compose import load_settings
from headrace.errors import HeadraceError
from pipelines.cluster.nodes import Node
from pipelines.cluster.placement import Demand, count_streams, plan_placement
from pipelines.cluster.resources import share_cpus
from train.launch.ranks import settle_ranks

GPU = [Node(f"gpu{n}", "", 48, 4, 0, False) for n in range(2)]
CPU = [Node(f"cpu{n}", "", 32, 0, 0, False) for n in range(3)]


def placed(nodes, *overrides, shrink_to_fit=False, **demand):
    demand = {"ranks": 8, "cpus_per_rank": "auto"} | demand
    return plan_placement(Demand(loader=load_settings(overrides).loader, **demand), nodes, shrink_to_fit=shrink_to_fit)


def test_the_pool_fills_the_cpu_nodes_and_leaves_the_gpu_nodes_alone():
    placement = placed(GPU + CPU)
    assert (list(placement.nodes), placement.actors, placement.cpus_per_actor) == (CPU, 96, 1)


@pytest.mark.parametrize(
    ("nodes", "overrides", "actors"), [(GPU + CPU, ["loader.on_trainer_nodes=true"], 184), (GPU, [], 88)]
)
def test_the_pool_shares_the_trainers_nodes_if_told_or_if_there_are_no_others(nodes, overrides, actors):
    placement = placed(nodes, *overrides)
    assert (list(placement.nodes), placement.actors, placement.cpus_per_rank) == (nodes, actors, 1)


def test_too_large_a_pool_is_refused_asked_of_an_autoscaler_or_after_a_loss_shrunk():
    with pytest.raises(HeadraceError, match=r"^loader.actors=400 × 0.25 .* only 96"):
        placed(GPU + CPU, "loader.actors=400")
    growing = placed(GPU + CPU, "loader.actors=400", can_grow=True)
    assert (growing.actors, growing.cpus_per_actor, growing.missing_actors) == (96, 1, 304)
    assert placed(GPU + CPU[:1], "loader.actors=96", "loader.cpus_per_actor=1", shrink_to_fit=True).actors == 32


def test_processes_that_fit_the_sum_of_cpus_but_not_their_nodes_are_refused():
    with pytest.raises(HeadraceError, match=r"scale.workers=500 × 0.25 .* 2 node\(s\), which have room for 384"):
        placed(GPU + CPU, ranks=500)
    with pytest.raises(HeadraceError, match=r"loader.actors=2 × 40 CPUs \(loader.cpus_per_actor\).* room for 0"):
        placed(GPU + CPU, "loader.cpus_per_actor=40")


@pytest.mark.parametrize("count", range(1, 6))
@pytest.mark.parametrize("ranks", range(1, 4))
def test_shares_of_a_cpu_fit_into_nodes_of_one(count, ranks):
    placement = placed([Node(str(n), "", 1, 0, 0, False) for n in range(count)], ranks=ranks)
    assert placement.cpus_per_actor == placement.cpus_per_rank
    assert count * int(1 / placement.cpus_per_actor) >= ranks + placement.actors


def test_gpus_that_are_not_up_yet_are_refused_only_without_an_autoscaler():
    scale = load_settings(["scale.workers=16", "scale.gpus_per_worker=1"]).scale
    assert settle_ranks(scale, CPU, can_grow=True)[:2] == (16, 1)
    with pytest.raises(HeadraceError, match=r"needs 16 GPU\(s\), but there are 8"):
        settle_ranks(scale, GPU + CPU)


@pytest.mark.parametrize(
    ("cpus", "ranks", "actors"), [(1, 1, "auto"), (2, 1, "auto"), (2, 4, 3), (2, 7, "auto"), (64, 8, "auto")]
)
def test_ranks_and_actors_never_reserve_more_cpus_than_there_are(cpus, ranks, actors):
    loader = load_settings([f"loader.actors={actors}"]).loader
    shares = share_cpus(cpus, loader, ranks=ranks, cpus_per_rank="auto", ranks_are_ours=True)
    assert shares.actors * shares.cpus_per_actor + ranks * shares.cpus_per_rank <= cpus
    assert shares.actors >= 1


def test_impossible_requests_are_refused_with_their_sum():
    settings = load_settings(["loader.actors=2", "loader.cpus_per_actor=1", "scale.gpus_per_worker=1"])
    with pytest.raises(
        HeadraceError, match=r"scale.workers=1 × 1 .* loader.actors=2 × 1 .* = 3 CPUs, but there are only 2"
    ):
        share_cpus(2, settings.loader, ranks=1, cpus_per_rank=1, ranks_are_ours=True)
    with pytest.raises(HeadraceError, match=r"needs 1 GPU.*there are 0.*scale\.gpus_per_worker=0"):
        settle_ranks(settings.scale, [Node("a", "", 2, 0, 0, False)])


def test_gpus_are_used_where_there_are_any():
    scale = load_settings().scale
    assert settle_ranks(scale, [Node("a", "", 32, 4, 0, False)])[:2] == (4, 1)
    assert settle_ranks(scale, [Node("a", "", 2, 0, 0, False)]) == (1, 0, 2, {})


@pytest.mark.parametrize(("ranks", "streams"), [(4, 1), (8, 2)])
def test_each_trainer_node_has_a_stream_with_its_share_of_the_pool(ranks, streams):
    cpu_nodes = [Node(f"cpu{n}", "", 32, 0, 0, False) for n in range(4)]
    demand = Demand(loader=load_settings().loader, ranks=ranks, cpus_per_rank="auto", on_gpu=True)
    placement = plan_placement(demand, GPU + cpu_nodes)
    assert count_streams(placement, demand) == streams
    shares = [placement.share(stream, streams) for stream in range(streams)]
    assert [node for share in shares for node in share.nodes] == cpu_nodes
    assert [share.actors for share in shares] == [128 // streams] * streams
