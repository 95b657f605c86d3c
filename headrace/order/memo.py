"""A small per-object cache for methods of frozen values."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

Method = TypeVar("Method", bound=Callable[..., Any])


def recent(size: int | Callable[[Any], int]) -> Callable[[Method], Method]:
    """Caches a method's `size` newest results for each object. Unlike `lru_cache`, it keeps no object alive.

    `size` may be a function of the object.
    """

    def decorate(method: Method) -> Method:
        results: WeakKeyDictionary[object, dict[tuple[object, ...], Any]] = WeakKeyDictionary()

        @wraps(method)
        def cached(self: object, *args: object) -> Any:
            entries = results.get(self, {})
            if args not in entries:
                entries = {**entries, args: method(self, *args)}
                kept = size(self) if callable(size) else size
                results[self] = dict(list(entries.items())[-kept:])  # replaced whole, so threads need no lock
            return entries[args]

        return cast(Method, cached)

    return decorate
