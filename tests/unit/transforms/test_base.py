import pickle
import random
from functools import partial

import numpy as np
import pytest

from headrace.batching.batch_steps import BatchSteps
from headrace.config.targets import live_target
from headrace.order.draws import derive
from headrace.transforms.base import Transform


class Draw:
    def __init__(self, is_thread_safe=False):
        self.is_thread_safe = is_thread_safe

    def __call__(self, batch, rng):
        return {"own": [rng.random()], "global": [random.random()]}


def test_it_is_given_only_what_it_asks_for_and_pickles_after_a_call():
    transform = Transform.of(Draw())
    first = transform({}, rng=np.random.default_rng(0), keys=None)
    assert pickle.loads(pickle.dumps(transform))({}, rng=np.random.default_rng(0))["own"] == first["own"]


@pytest.mark.parametrize("is_thread_safe", [False, True])
def test_the_global_generators_are_seeded_unless_a_step_says_that_threads_may_run_it(is_thread_safe):
    steps = BatchSteps([live_target(partial(Draw(is_thread_safe)))])
    first, second = (steps({"row_id": np.arange(1), "valid": np.ones(1, bool)}, derive(0)) for _ in range(2))
    assert steps.is_thread_safe == is_thread_safe
    assert first["own"] == second["own"]
    assert (first["global"] != second["global"]) == is_thread_safe
