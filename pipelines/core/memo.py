"""A small per-object cache for methods of frozen values."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

Method = TypeVar("Method", bound=Callable[..., Any])


def recent(size: int) -> Callable[[Method], Method]:
    """Keeps a method's newest results. Unlike with `lru_cache`, they die with their object."""

    def decorate(method: Method) -> Method:
        results: WeakKeyDictionary[object, dict[tuple[object, ...], Any]] = WeakKeyDictionary()

        @wraps(method)
        def cached(self: object, *args: object) -> Any:
            known = results.get(self, {})
            if args not in known:
                known = {**known, args: method(self, *args)}
                results[self] = dict(list(known.items())[-size:])  # replaced whole, so threads need no lock
            return known[args]

        return cast(Method, cached)

    return decorate
