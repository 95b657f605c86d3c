"""On two ranks, our Trainer gives what the stock class gives on one, however the last batch falls."""

import os
from itertools import product

import pytest
import torch

from tests.support.processes import TORCHRUN, command
from tests.support.trainers import CASES, assert_close, our_outcome, stock_outcome, write_tables

IN_CI = ("classes", "regression", "several labels", "token classes", "next tokens", "packed", "boxes", "own loss")
GROUPS = {"some": IN_CI, "others": tuple(name for name in CASES if name not in IN_CI)}
TRAINING = ("loss", "grad_norm", "weights", "tokens")


@pytest.fixture(scope="module", params=["some", pytest.param("others", marks=pytest.mark.release)])
def launch(request, tmp_path_factory):
    """The cases that one launch has run, its folder, and each rank's outcomes."""
    names, folder = GROUPS[request.param], write_tables(tmp_path_factory.mktemp("ranks"))
    env = os.environ | {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    command(*TORCHRUN, "--nproc-per-node=2", "-m", "tests.support.trainers", folder, *names, env=env)
    return names, folder, [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in range(2)]


def only(outcome, names, case=None):
    """On rows of differing lengths, TRL's `eval_loss` is a mean of each rank's mean, and so depends on the ranks."""
    return {name: outcome[name] for name in names if (case, name) != ("sft collated", "eval_loss")}


@pytest.mark.parametrize("table", ["short", "stand-in"])
def test_each_real_row_counts_once(launch, table, tmp_path, subtests):
    names, folder, ranks = launch
    for name in names:
        if not CASES[name].takes_means_of_tokens:
            with subtests.test(name):
                expected = stock_outcome(name, folder / table, tmp_path)
                for found in ranks:
                    assert_close(only(found[name, table], expected, name), only(expected, expected, name), name)


def test_whole_batches_give_what_the_stock_class_gives_on_two_ranks(launch):
    names, _, ranks = launch
    for name, found in product(names, ranks):
        for ours, stock in found[name, "whole"]:
            assert_close(ours, stock, name)


def test_a_resume_in_mid_epoch_goes_on_alike_on_two_ranks_or_one(launch, tmp_path):
    names, folder, ranks = launch
    for name in names:
        resumes = [found[name, "resumed"] for found in ranks]
        if not CASES[name].takes_means_of_tokens:
            resumes.append(our_outcome(name, folder / "short", tmp_path, resume=f"{folder}/two/{name}/checkpoint-2"))
        compared = (*TRAINING, "eval_loss")
        for resumed in resumes:
            assert_close(only(resumed, compared, name), only(ranks[0][name, "short"], compared, name), name)


@pytest.mark.parametrize("launch", ["some"], indirect=True)
def test_tensor_parallel_ranks_get_the_same_rows_and_report_them_once(launch, tmp_path):
    _, folder, ranks = launch
    for name in ("classes", "next tokens"):
        expected = stock_outcome(name, folder / "stand-in", tmp_path)
        del expected["tokens"]  # which the stock class counts on every replica
        for found in ranks:
            assert_close(only(found[name, "replicas"], expected), expected, name)
