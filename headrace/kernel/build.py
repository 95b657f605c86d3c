"""Compiles the kernel. An install runs this; to run it again, `python -m headrace.kernel.build`.

The result is a plain shared library, so it needs no Python headers and suits every version of Python. This module
imports nothing of Headrace, since the build hook runs it before the dependencies are installed.
"""

import os
import platform
import shlex
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

SOURCES = Path(__file__).parent / "src"
FOLDER = Path(__file__).parent / "lib"
# Fusing a multiplication with an addition would change how the resize's weights round.
FLAGS = ("-std=c11", "-O3", "-ffp-contract=off")
VARIANTS: dict[str, tuple[str, ...]] = {"portable": ()}
if platform.machine() == "x86_64":
    VARIANTS["avx2"] = ("-mavx2", "-mbmi2")


class BuildError(Exception):
    """There is no C compiler, or it failed."""


def file_name(variant: str) -> str:
    """A library's name has a digest of its sources, so that one built from other sources is never loaded."""
    digest = sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))))
    return f"{variant}-{platform.machine()}-{digest.hexdigest()[:12]}.so"


def build(folder: Path = FOLDER) -> list[Path]:
    """Compiles each variant with `$CC`, or else `cc`. Returns the libraries, which replace any others in the folder."""
    folder.mkdir(exist_ok=True)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    libraries = []
    for variant, flags in VARIANTS.items():
        library = folder / file_name(variant)
        output = ["-shared", "-fPIC", "-fvisibility=hidden", "-o", str(library)]
        command = [*compiler, *FLAGS, *flags, *output, *map(str, sorted(SOURCES.glob("*.c")))]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
        except OSError as error:
            raise BuildError(f"There is no C compiler ({error}). Install one, or name it in CC.") from None
        except subprocess.CalledProcessError as error:
            raise BuildError(f"{shlex.join(compiler)} failed:\n{error.stderr}") from None
        libraries.append(library)
    for outdated in set(folder.glob("*.so")) - set(libraries):
        outdated.unlink()
    return libraries


if __name__ == "__main__":
    try:
        print("Built", *build(), sep="\n  ")
    except (BuildError, OSError) as error:
        sys.exit(str(error))
