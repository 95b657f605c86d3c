"""Checks from each node, before it is given work, that it runs the same code and reaches the same files."""

import importlib.util
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from importlib import metadata
from pathlib import Path

import ray

from headrace.errors import HeadraceError, last_line
from headrace.imports import application
from headrace.lake.index import Index
from headrace.lake.storage import Stat, Storage
from headrace.urls import redact_url
from pipelines.cluster.nodes import Node, alive, pinned

# The libraries on which pixels, tokens or weights depend. The second kind is compared only on trainer nodes, and only
# if the driver has imported it.
_LIBRARIES = ("albumentations", "numpy", "opencv-python-headless", "pillow", "pyarrow", "simplejpeg")
_TRAINING_LIBRARIES = ("tokenizers", "torch", "torchvision", "timm", "transformers")
# The pool needs these for some tasks. They are compared if the driver has imported them, on the nodes that have them.
_OPTIONAL_LIBRARIES = ("av", "soundfile", "soxr", "timm", "tokenizers", "torchvision")
_ANSWER_SECONDS = 180


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What a node must have in common with the driver. Each file is keyed by the setting that messages name for it."""

    storage: Storage
    code: Mapping[str, str | None]  # see `code_versions`
    optional: Mapping[str, str | None] = field(default_factory=dict)  # the versions of libraries that it may lack
    readable: Mapping[str, tuple[str, Stat | None]] = field(default_factory=dict)  # a URL, and its size and time
    writable: Mapping[str, str] = field(default_factory=dict)  # the URL of a file that the driver wrote


def code_versions(user_modules: Iterable[str], *, training: bool) -> dict[str, str | None]:
    """Returns each library's version here and, under "module NAME", a digest of each module's source; None if missing.

    The modules are Headrace's own and `user_modules`.
    """
    libraries, modules = list(_LIBRARIES), ["headrace", "pipelines"]
    if training:
        libraries += [name for name in _TRAINING_LIBRARIES if name in sys.modules]
        modules.append("train")
    modules += sorted(user_modules)
    return {name: _version(name) for name in libraries} | {f"module {name}": _digest(name) for name in modules}


def pool_requirements(storage: Storage, indexes: Sequence[Index], user_modules: Iterable[str]) -> Requirements:
    """Returns what a node of the pool needs. A table's first file stands for it; the others are checked when read."""
    readable = {
        f"{name} of data.sources.{source}" if source else name: (table.url(0), Stat(*table.files[0][1:]))
        for name, index in zip(
            ("a file" if indexes[0].sources else "data.path", "the validation rows"), indexes, strict=False
        )
        for source, table in (index.sources or {"": index}).items()
    }
    code = code_versions(user_modules, training=False)
    optional = {name: _version(name) for name in _OPTIONAL_LIBRARIES if name in sys.modules}
    return Requirements(storage=storage, code=code, optional=optional, readable=readable)


def _version(library: str) -> str | None:
    try:
        return metadata.version(library).partition("+")[0]  # builds for CPU and for CUDA may meet in a cluster
    except metadata.PackageNotFoundError:
        return None


def _digest(module: str) -> str | None:
    """Hashes the Python source of a module or package. Returns None if it cannot be found."""
    if module in application.PACKAGES:  # by path, since a user's package may have the same name
        return _hash_files(application.folder(module).rglob("*.py"))
    spec = importlib.util.find_spec(module)
    if not spec:
        return None
    if not spec.has_location and not spec.submodule_search_locations:
        return "built in"
    folders = spec.submodule_search_locations
    return _hash_files(Path(next(iter(folders))).rglob("*.py") if folders else [Path(str(spec.origin))])


def _hash_files(files: Iterable[Path]) -> str:
    return sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()[:12]


def _problem(requirements: Requirements) -> str | None:
    """Runs on the node being checked. Returns its first problem, worded to follow the node's name, or None."""
    installed = {name: version for name, version in requirements.optional.items() if _version(name)}
    for name, expected in (installed | dict(requirements.code)).items():
        actual = _digest(name.removeprefix("module ")) if name.startswith("module ") else _version(name)
        if actual != expected:
            on_node, on_driver = actual or "missing", expected or "missing"
            return f"runs other code: {name} is {on_node} there, and {on_driver} here. Install the same on every node."
    try:
        for setting, (url, expected_stat) in requirements.readable.items():
            if not requirements.storage.exists(url):
                return f"does not see {url} ({setting}). Put it on S3, or on a file system that the nodes share."
            if expected_stat and not requirements.storage.is_unchanged(url, expected_stat):
                return f"has another {url} ({setting}): its size or time differs. Copy it with `rsync -a`, or share it."
        for setting, url in requirements.writable.items():
            if not requirements.storage.exists(url):
                return f"does not see {setting}. Put it on S3, or on a file system that the nodes share."
            requirements.storage.write(url, b"")
    except HeadraceError as error:
        return f"cannot use {setting}. {error}"
    return None


def problems(nodes: Sequence[Node], requirements: Requirements) -> dict[Node, str]:
    """Checks the nodes in parallel, and returns a message for each that fails. One that dies meanwhile is left out."""
    calls = {node: pinned(_problem, node).remote(requirements) for node in nodes}
    done, _ = ray.wait(list(calls.values()), num_returns=len(calls), timeout=_ANSWER_SECONDS)
    messages = {}
    for node, call in calls.items():
        try:
            problem = ray.get(call) if call in done else f"has not answered in {_ANSWER_SECONDS} s."
        except ray.exceptions.RayError as error:
            problem = f"cannot run Headrace ({last_line(error)}). Install the same on every node."
        if problem and node in alive():
            messages[node] = redact_url(f"Node {node} {problem}")
    return messages


def check(nodes: Sequence[Node], requirements: Requirements, folders: Mapping[str, str]) -> None:
    """Raises if any node fails the requirements.

    `folders` maps a setting to a folder that the nodes must share with this process and be able to write to. That is
    tested with a marker file, which is removed afterwards.
    """
    markers = {setting: f"{url}/.reach-{uuid.uuid4().hex}" for setting, url in folders.items()}
    try:
        for marker in markers.values():
            requirements.storage.write(marker, b"")
        messages = list(problems(nodes, replace(requirements, writable=markers)).values())
    finally:
        for marker in markers.values():
            requirements.storage.remove(marker)
    if messages:
        others = f" {len(messages) - 1} more node(s) failed the check." if len(messages) > 1 else ""
        raise HeadraceError(messages[0] + others)
