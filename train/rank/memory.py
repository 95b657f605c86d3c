"""Turns running out of memory into a message that names the settings to lower."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.errors import HeadraceError


@contextmanager
def explaining_memory(batch_size: int, accumulate: int) -> Iterator[None]:
    """Turns a failed allocation in the block, on the CPU or a GPU, into a `HeadraceError`."""
    from headrace.loader.gpus import is_out_of_memory  # imports Torch, which `out_of_memory` does not need

    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise HeadraceError(out_of_memory(batch_size, accumulate)) from None
        raise


def out_of_memory(size: int, accumulate: int) -> str:
    """Returns the message for a run that is out of memory with batches of this `size`."""
    return (
        f"Out of memory. Lower loader.batch_size={size} to {max(1, size // 2)}, with train.accumulate={2 * accumulate} "
        "for the same updates; or lower image_size or text.max_length, or set train.precision=bf16."
    )
