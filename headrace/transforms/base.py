"""The one form in which a pipeline holds a function of a sample or of a batch."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from headrace.transforms.fingerprint import fingerprint, innermost


@dataclass(frozen=True)
class Transform:
    """A function that changes a sample or a batch, under the name by which messages know it."""

    name: str
    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Transform":
        """Names a function, or a callable object after its class."""
        code = function if inspect.isroutine(function) else type(function)
        module = str(getattr(code, "__module__", "builtins")).replace(
            "__mp_main__", "__main__"
        )  # a script's name in a spawned process
        return cls(f"{module}.{code.__qualname__}", function)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of its code and of the values that it uses, as they were when this was first read."""
        return fingerprint(self.function)

    @property
    def is_thread_safe(self) -> bool:
        """Whether the function has `is_thread_safe = True`, its promise to draw only from the `rng` or `keys` given.

        Any other may draw from the global generators. Those are seeded for it, so it needs a process of its own.
        """
        return getattr(innermost(self.function), "is_thread_safe", False) is True

    @cached_property
    def parameters(self) -> frozenset[str]:
        """The names of its parameters, apart from any `**options`."""
        try:
            listed = inspect.signature(getattr(self.function, "forward", self.function)).parameters
        except ValueError:  # compiled code may not tell
            return frozenset()
        return frozenset(name for name, own in listed.items() if own.kind is not own.VAR_KEYWORD)

    def __call__(self, *values: Any, **offered: Any) -> Any:
        """Calls the function with `values`, and with whichever of `offered` it has a parameter for."""
        return self.function(*values, **{name: own for name, own in offered.items() if name in self.parameters})

    def __repr__(self) -> str:
        return repr(self.function)
