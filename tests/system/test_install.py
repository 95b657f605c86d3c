"""Headrace as it is installed, from a wheel or a git URL, and run outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import command
from tests.support.projects import write_project
from tests.support.runs import result
from tests.support.tables import ROOT


def install(source, folder):
    """Returns the environment in which that copy, and not the checkout, is the first on the path."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder, source], check=True)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return inherited | {"PYTHONPATH": str(folder), "PATH": f"{folder}/bin{os.pathsep}{os.environ['PATH']}"}


def script(*arguments, env):
    done = subprocess.run(["headrace", *arguments], env=env, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_wheel(folder, **variables):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, env=os.environ | variables, check=True)
    return install(next(folder.glob("*.whl")), folder / "site")


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    return install_wheel(tmp_path_factory.mktemp("wheel"))


def kernel_and_pixels(table, env):
    """Prints where the kernel was found, and a digest of two pipelines' first batches."""
    Path("pixels.py").write_text(
        "import headrace, zlib\n"
        "from headrace.kernel import library\n"
        f"images = [headrace.load('data.path={table}', seed=seed).batch(0)['image'] for seed in (0, 1)]\n"
        "print(library.find(), 'digests:', *map(zlib.crc32, images))\n"
    )
    return subprocess.run([sys.executable, "pixels.py"], env=env, capture_output=True, text=True, check=True)


def test_without_a_compiler_the_install_gives_the_same_pixels_and_says_so_once(from_wheel, table, tmp_path):
    with_kernel = kernel_and_pixels(table, from_wheel)
    without = kernel_and_pixels(table, install_wheel(tmp_path, CC="no-such-compiler"))
    assert f"{from_wheel['PYTHONPATH']}/headrace/kernel/lib/" in with_kernel.stdout
    assert without.stdout == "None digests:" + with_kernel.stdout.partition("digests:")[2]
    assert (without.stderr.count("kernel is not built"), with_kernel.stderr.count("kernel is not built")) == (1, 0)


def test_the_wheel_finds_its_configs_and_sample_from_an_empty_folder(from_wheel):
    site = Path(from_wheel["PYTHONPATH"])
    assert f"path: {site}/pipelines/sample" in command("app.train", "--cfg", env=from_wheel)
    assert "Rows: 6,000" in script("describe", env=from_wheel)
    assert (site / "headrace/py.typed").exists()


def test_the_script_trains_beside_a_users_modules_of_the_same_names_and_uses_them(from_wheel):
    write_project("packages")
    invert = "[{_target_: pipelines.mine.invert}]"  # with just one of the two inverted, the accuracy is near 0
    own = [f"augment={invert}", f"val_augment={invert}", "model._target_=app.mine.network"]
    script("train", *own, "train.epochs=1", "run.dir=out", env=from_wheel)
    assert result(Path("out"))["val_rows"] == 1000
    assert result(Path("out"))["val_accuracy"] > 0.6


@pytest.mark.release
def test_the_wheel_learns_the_sample_as_a_module(from_wheel):
    command("app.train", "run.dir=out", env=from_wheel)
    assert result(Path("out"))["val_rows"] == 1000
    assert result(Path("out"))["val_accuracy"] >= 0.8


@pytest.mark.release
def test_a_git_url_trains_as_a_module_and_resumes_as_a_script(table, tmp_path):
    env = install(f"git+file://{ROOT}", tmp_path / "site")
    assert f"{tmp_path}/site/headrace/kernel/lib/" in kernel_and_pixels(table, env).stdout
    command("app.train", "run.dir=out", "train.max_steps=2", env=env)
    assert "from step 2" in script("train", "run.dir=out", "train.max_steps=4", env=env)
    assert (result(Path("out"))["steps"], result(Path("out"))["val_rows"]) == (4, 1000)


@pytest.mark.parametrize("layout", ["packages", pytest.param("folders", marks=pytest.mark.release)])
def test_a_users_script_is_fed_through_ray_beside_its_own_pipelines(from_wheel, layout):
    write_project(layout)
    Path("main.py").write_text(
        "import headrace, pipelines.mine\n"
        "pipe = headrace.load('loader.actors=1', augment=[pipelines.mine.invert, lambda image: image // 2])\n"
        "batch = next(pipe.feed(stop_step=1).batches())\n"
        "print('same:', (batch['image'] == pipe.batch(0)['image']).all(), batch['image'].max())\n"
    )
    assert "same: True 127" in command("main", env=from_wheel)
