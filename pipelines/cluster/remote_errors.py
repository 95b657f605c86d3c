"""Reads the errors that Ray brings from other processes."""

from ray.exceptions import RayTaskError

from headrace.errors import HeadraceError


def unwrapped(error: HeadraceError) -> HeadraceError:
    """Returns the error as another process raised it, without the tracebacks that Ray wraps around it."""
    return unwrapped(error.cause) if isinstance(error, RayTaskError) else error


def one_line_cause(error: BaseException) -> str:
    """Describes the innermost error by its type and its message's first line, or the last if that is a traceback."""
    if isinstance(error, RayTaskError):
        return one_line_cause(error.cause)
    message = str(error)
    lines = [line.strip() for line in message.splitlines() if line.strip()] or [""]
    has_traceback = "Traceback" in message or "File " in message
    summary = lines[-1] if has_traceback else lines[0]
    return f"{type(error).__name__}: {summary[:300]}"
