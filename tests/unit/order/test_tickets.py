"""Seeking a ticket by arithmetic finds what counting from the start would."""

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.order.tickets import TRAINING, StepRange, Ticket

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
