"""Stops Hugging Face's own `Trainer` from reading a loader, with which it would be wrong without a word."""

import inspect

from headrace.errors import HeadraceError

_PLUMBING = ("headrace.", "accelerate.", "torch.")


def refuse_stock_trainer(world_size: int) -> None:
    """Raises if the caller is iterating on behalf of `transformers.Trainer`. Only the call stack can tell.

    A dataset of the user's that draws on a whole, unsharded loader is a dataset like any other, and may go on.
    """
    frame, is_wrapped = inspect.currentframe(), False
    while frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("headrace.loader.huggingface"):
            return
        is_wrapped = is_wrapped or not module.startswith(_PLUMBING)
        is_iterated = frame.f_code.co_name in ("__iter__", "__next__")
        if frame.f_back.f_globals.get("__name__") == "transformers.trainer":
            if is_iterated and (world_size > 1 or not is_wrapped):
                raise HeadraceError(
                    "transformers.Trainer cannot read a Headrace loader: it would miscount short batches and padding, "
                    "and save no place to resume from. Use headrace.loader.huggingface.Trainer(model, args, "
                    "pipe=pipe), or put that class first among your Trainer's bases."
                )
            return
        frame = frame.f_back
