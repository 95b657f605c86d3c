"""A checkpoint that is written while training goes on is that of its own step, and a failed write is not lost."""

import threading
from collections import Counter
from unittest.mock import Mock

import pytest
import torch

from train.rank.checkpoint_writer import CheckpointWriter

CPU = torch.device("cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_later_steps_do_not_reach_a_state_that_is_being_written(device):
    written, may_write = [], threading.Event()
    writer = CheckpointWriter(lambda state: may_write.wait() and written.append(state), torch.device(device))
    weights = torch.zeros(2**24 if device == "cuda" else 4, device=device)
    state = {"model": {"weight": weights}, "optimizer": [{"step": torch.zeros(())}], "milestones": Counter([3])}
    for _ in range(999):  # which a GPU is still doing when the write starts
        weights += 1
    writer.start(state)
    for tensor in (weights, state["optimizer"][0]["step"]):
        tensor += 1
    state["milestones"][4] = 1
    may_write.set()
    writer.start(state)
    writer.wait()
    assert [own["model"]["weight"].unique().tolist() for own in written] == [[999], [1000]]
    assert [own["optimizer"][0]["step"].item() for own in written] == [0, 1]
    assert [own["milestones"] for own in written] == [Counter([3]), Counter([3, 4])]
    assert all(own["model"]["weight"].is_cpu for own in written)


@pytest.mark.parametrize("then", [CheckpointWriter.wait, lambda writer: writer.start({})])
def test_a_failed_write_raises_from_the_next_call(then):
    writer = CheckpointWriter(Mock(side_effect=OSError("No space left")), CPU)
    writer.start({})
    with pytest.raises(OSError, match="No space left"):
        then(writer)


def test_a_state_that_memory_has_no_room_to_copy_is_written_at_once(monkeypatch):
    monkeypatch.setattr("headrace.local.machine.memory_bytes", lambda: 1000)
    written, state = [], {"weight": torch.zeros(100)}
    CheckpointWriter(written.append, CPU).start(state)
    assert written[0] is state
