import threading

import pytest

from pipelines.stream.rank_queues import BlockGone, RankQueues
from tests.support.processes import wait_until


def stocked(count, **options):
    queues, put = RankQueues(world_size=2, rounds_ahead=1, **options), []
    threading.Thread(target=lambda: [(put.append(n), queues.put(n)) for n in range(count)], daemon=True).start()
    return queues, put


def test_each_rank_gets_its_block_of_each_round():
    queues, _ = stocked(20, first_round=5)
    assert [queues.take(rank, round_, 30) for round_ in range(5, 15) for rank in (0, 1)] == list(range(20))


def test_the_slowest_rank_holds_the_stream_back_and_is_named():
    queues, put = stocked(20, first_round=0)
    assert queues.take(0, 1, 30) == 2
    wait_until(queues.laggards)
    assert (queues.take(0, 2, 0.05), queues.laggards(), put) == (None, [1], [0, 1, 2, 3])
    assert (queues.take(1, 1, 30), queues.take(0, 2, 30)) == (3, 4)


def test_a_block_may_be_asked_for_again_until_the_next_is():
    queues, _ = stocked(20, first_round=0)
    assert [queues.take(0, round_, 30) for round_ in (0, 0, 1)] == [0, 0, 2]
    with pytest.raises(BlockGone):
        queues.take(0, 0, 30)


def test_a_failure_comes_after_the_blocks_before_it():
    queues = RankQueues(world_size=1, first_round=0, rounds_ahead=2)
    queues.put("block")
    queues.fail(OSError("lost"))
    assert queues.take(0, 0, 30) == "block"
    with pytest.raises(OSError, match="lost"):
        queues.take(0, 1, 30)
