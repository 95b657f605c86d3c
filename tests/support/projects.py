"""A user's project whose modules have the names of Headrace's own top-level packages."""

from pathlib import Path

NAMES = ("app", "conf", "pipelines", "train")
_MINE = """
OWNER = "user"

def invert(image):
    return 255 - image

def network(num_classes, image_size):
    from torch import nn
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * image_size**2, num_classes))
"""


def write_project(layout, folder=Path()):
    """`modules` is train.py and so on; `packages` have an __init__.py, and `folders` have none."""
    for name in NAMES:
        files = {f"{name}/{inner}.py": _MINE for inner in ("mine", "config", "models/mine")}
        if layout == "packages":
            files[f"{name}/__init__.py"] = ""
        for path, text in ({f"{name}.py": _MINE} if layout == "modules" else files).items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
    (folder / "conf").mkdir(exist_ok=True)
    (folder / "conf/config.yaml").write_text("not_ours: true\n")
