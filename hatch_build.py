"""Compiles the kernel into a wheel, or beside its sources for an editable install. With no compiler, omits it."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        kernel = runpy.run_path(f"{self.root}/headrace/kernel/build.py")
        self._scratch = tempfile.TemporaryDirectory()
        try:
            libraries = kernel["build"](kernel["FOLDER"] if version == "editable" else Path(self._scratch.name))
        except kernel["BuildError"] as error:
            self.app.display_warning(f"Headrace will run without its compiled kernel, and so more slowly. {error}")
            return
        if version != "editable":
            build_data["force_include"] |= {str(path): f"headrace/kernel/lib/{path.name}" for path in libraries}
            # A manylinux tag is for auditwheel to give, once it has checked the libraries.
            platform = next(tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
