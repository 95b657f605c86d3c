"""Seeking a ticket by arithmetic finds what counting from the start would."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.order.tickets import TRAINING, VALIDATION, StepRange, Ticket

small = st.integers(1, 9)


@settings(max_examples=400)
@given(st.integers(0, 30), st.integers(0, 40), small, st.integers(0, 5), st.booleans(), st.integers(0, 5), small)
def test_any_round_is_found(start, length, steps_per_epoch, val_steps, validates_first, shift, ticket_steps):
    steps = StepRange(
        start_step=start,
        stop_step=start + length,
        steps_per_epoch=steps_per_epoch,
        val_steps=val_steps,
        validates_first=validates_first and val_steps > 0,
        step_shift=shift,
    )
    counted = [
        Ticket(split, step, min(ticket_steps, own.stop - step), 1)
        for split, own in steps.phases()
        for step in own[::ticket_steps]
    ]
    for round_ in range(len(counted) + 2):
        found = steps.tickets(ticket_steps=ticket_steps, world_size=3, first_round=round_, ranks=range(1, 2))
        assert list(found) == counted[round_:]
    for round_, ticket in enumerate(counted):
        for step in range(ticket.step, ticket.step + ticket.steps) if ticket.split == TRAINING else ():
            assert steps.round_of(step, ticket_steps=ticket_steps) == round_
    assert steps.round_of(steps.stop_step, ticket_steps=ticket_steps) == len(counted)


def test_a_round_that_no_count_would_reach():
    steps = StepRange(start_step=0, stop_step=10**15, steps_per_epoch=1000, val_steps=10)
    first = next(steps.tickets(ticket_steps=10, world_size=1000, first_round=101 * 10**11 + 3))
    assert first == Ticket(TRAINING, 10**14 + 30, 10, 0)


def step_by_step(steps, ticket_steps):
    """Rank 0's tickets, worked out one step at a time."""
    tickets, is_open = [], False

    def validate(epoch):
        first = epoch * steps.val_steps
        for offset in range(0, steps.val_steps, ticket_steps):
            tickets.append(Ticket(VALIDATION, first + offset, min(ticket_steps, steps.val_steps - offset), 0))

    if steps.validates_first:
        validate(steps.epoch_of(max(0, steps.start_step - 1)))
    for step in range(steps.start_step, steps.stop_step):
        if is_open:
            tickets[-1] = tickets[-1]._replace(steps=tickets[-1].steps + 1)
        else:
            tickets.append(Ticket(TRAINING, step, 1, 0))
        ends_epoch = (step + 1 + steps.step_shift) % steps.steps_per_epoch == 0
        is_due = (step + 1) % steps.validate_every == 0 if steps.validate_every else ends_epoch
        is_open = tickets[-1].steps < ticket_steps and not ends_epoch and not is_due
        if is_due or (steps.validates_last and step + 1 == steps.stop_step):
            validate(steps.epoch_of(step))
    return tickets


def test_validations_every_few_steps_are_where_counting_puts_them():
    rng = random.Random(0)
    for _ in range(300):
        start, ticket_steps = rng.randrange(30), rng.randint(1, 5)
        steps = StepRange(
            start_step=start,
            stop_step=start + rng.randrange(70),
            steps_per_epoch=rng.randint(1, 8),
            val_steps=rng.randint(1, 3),
            validate_every=rng.choice([None, *range(1, 10)]),
            validates_first=rng.random() < 0.5,
            validates_last=rng.random() < 0.5,
            step_shift=rng.randint(-min(start, 5), 5),
        )
        counted = step_by_step(steps, ticket_steps)
        for round_ in (0, len(counted), *rng.choices(range(len(counted) + 2), k=6)):
            assert list(steps.tickets(ticket_steps=ticket_steps, world_size=1, first_round=round_)) == counted[round_:]
        for round_, ticket in enumerate(counted):
            if ticket.split == TRAINING:
                assert steps.round_of(ticket.step + rng.randrange(ticket.steps), ticket_steps=ticket_steps) == round_
        assert steps.round_of(steps.stop_step, ticket_steps=ticket_steps) == len(counted)


def test_a_far_round_is_found_between_validations_that_drift_through_the_epochs():
    steps = StepRange(start_step=0, stop_step=10**15, steps_per_epoch=1000, val_steps=10, validate_every=300)
    round_ = steps.round_of(3 * 10**14, ticket_steps=10)
    assert round_ == 3 * 10**13 + 10**12
    before = next(steps.tickets(ticket_steps=10, world_size=1, first_round=round_ - 1))
    assert before == Ticket(VALIDATION, (3 * 10**11 - 1) * 10, 10, 0)
