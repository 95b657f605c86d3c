"""Installs each peer into an environment of its own. It is laid over this one, so all share Torch and OpenCV.

python -m benchmarks.environments
"""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from benchmarks.loaders import LOADERS

_KORNIA = ("kornia==0.9.2",)


def python(name):
    """That of a loader, or of `kornia`."""
    return (
        sys.executable
        if name in LOADERS and not LOADERS[name].requirements
        else f"{sys.prefix}/peers/{name}/bin/python"
    )


def install(name, requirements):
    folder = Path(python(name)).parent.parent
    if (stamp := folder / "installed").exists() and stamp.read_text() == str(requirements):
        return
    print(f"Installing {name}", flush=True)
    venv.create(folder, clear=True, symlinks=True)
    own = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (own / "headrace.pth").write_text(sysconfig.get_path("purelib"))
    with (folder / "install.log").open("w") as log:
        failed = subprocess.call([python(name), "-m", "pip", "install", *requirements], stdout=log, stderr=log)
    if failed:
        print(f"{name} did not install, and will be listed as failed. See {log.name}.")
    else:
        stamp.write_text(str(requirements))


if __name__ == "__main__":
    for name, loader in LOADERS.items():
        if loader.requirements:
            install(name, loader.requirements)
    install("kornia", _KORNIA)
