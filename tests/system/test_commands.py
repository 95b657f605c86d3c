"""The commands as a user runs them, each with a Ray of its own."""

import os
import re
import shutil
import signal
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil
import pytest

from tests.support.clusters import ACTOR, Run, titled
from tests.support.processes import alive, command, start, wait_until
from tests.support.runs import result
from tests.support.tables import ROOT, photo_table


@pytest.mark.parametrize("workers", [1, pytest.param(4, marks=pytest.mark.release)])
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, workers):
    rows, typed = photo_table(tmp_path / "rows", rows=260), [f"scale.workers={workers}", "train.epochs=2"]
    whole, killed = (Run(tmp_path / name, rows, *typed, "loader.actors=1") for name in ("whole", "killed"))
    whole.start(None).finish() if workers > 1 else whole.in_process()  # which also shows that Ray changes nothing

    killed.hold_at(24).start(None).run_to(24)
    children = psutil.Process(killed.process.pid).children(recursive=True)
    listening = set()
    for child in children:
        with suppress(psutil.NoSuchProcess):  # Ray ends idle workers at any time
            listening |= {c.laddr.ip for c in child.net_connections() if c.status == "LISTEN"}
    killed.process.kill()
    assert listening, "Ray listens on several ports, so finding none means that nothing was checked"
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    wait_until(lambda: not alive(children), seconds=20)  # by themselves, Ray's workers would stay for a minute

    output = killed.hold_at(-1).start(None, "loader.actors=2").finish().output
    assert f"Resuming {killed.dir} from step 21" in output
    assert result(killed.dir) == result(whole.dir) | {"resumed_from_step": 21}
    killed.assert_as(whole)
    assert not re.search(r"INFO|WARNING|pid=|Traceback", output)


def test_ctrl_c_leaves_no_process_behind(tmp_path):
    process = start("app.bench", "train.epochs=500", "loader.actors=1")
    driver = psutil.Process(process.pid)
    wait_until(lambda: titled(ACTOR, driver.children(recursive=True)), process)
    children = driver.children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert (process.returncode, alive(children)) == (130, [])
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("loader.batchsize=3", "Did you mean loader.batch_size?"),
        ("scale.workers=3", "loader.batch_size=64 does not divide among 3 ranks; try 63 or 66."),
        ("loader.actors=9999", "loader.actors=9999"),
        ("ray.address=127.0.0.1:1", "Nothing answers at ray.address=127.0.0.1:1"),
    ],
)
def test_a_mistake_is_one_message(typed, message):
    (line,) = command("app.train", typed, status=1).splitlines()
    assert line.startswith("error: ")
    assert message in line


@pytest.mark.release
@pytest.mark.skipif(
    not (shutil.which("strace") and shutil.which("ip") and os.geteuid() == 0), reason="needs root, strace and ip"
)
def test_a_local_run_contacts_nothing_and_listens_only_on_loopback(tmp_path):
    """In a network namespace whose one outside link leads nowhere, with a home that holds no Ray config."""
    link = "ip link set lo up; ip link add out up type veth peer name end; ip addr add 192.0.2.2/24 dev out"
    trace = ["strace", "-fqq", "--seccomp-bpf", f"-o{tmp_path}/trace", "-etrace=connect,bind,listen,sendto,sendmmsg"]
    apart = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "timeout", "--signal=KILL", "400"]
    prefix = [*apart, "sh", "-ec", f'{link}; ip route add default dev out; exec "$@"', "sh", *trace]
    augment = "augment=[{_target_: albumentations.Blur}]"
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    process = start("app.train", "scale.workers=2", "train.max_steps=3", augment, prefix=prefix, env=env)
    try:  # its exit is not awaited: strace can fail or hang on processes that are stopped and then killed
        output = list(takewhile(lambda line: not line.startswith("Saved model.pt"), process.stdout))
    finally:
        process.kill()
        process.wait()
    assert any(line.startswith("Trained to step 3") for line in output), "".join(output)

    bound, reached, listening = {}, set(), set()
    for line in (tmp_path / "trace").read_text().splitlines():
        if call := re.match(r"(\d+) +(\w+)\((\d+)", line):
            thread, name, socket = call.groups()
            address = re.search(r'inet_addr\("(.*?)"\)|AF_INET6, "(.*?)"', line)
            address = address and (address[1] or address[2])
            if name == "bind":
                bound[thread, socket] = address
            elif name == "listen":
                listening.add(bound.get((thread, socket)))
            else:
                reached.add(address)
    loopback = {None, "127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert len(listening) > 1
    assert listening <= loopback
    assert reached <= loopback


def test_multirun_runs_each_combination_in_its_own_folder():
    output = command("app.describe", "-m", "loader.batch_size=100,300", "data.filter=label IN ('bag', 'top')")
    assert re.findall(r"Epoch: (\d+) steps", output) == ["12", "4"]


@pytest.mark.release
@pytest.mark.parametrize(
    "search",
    [
        ["optimizer.lr=0.003,0", "seed=1,2", "tune.concurrent=2"],
        ["tune.search=bayes", "tune.trials=3", "optimizer.lr=tag(log,interval(1e-6,1e-2))"],
    ],
    ids=["grid", "bayes"],
)
def test_a_search_prints_the_best_overrides_and_reads_the_table_once(search):
    output = command(
        "app.tune", *search, "train.epochs=4", "model.args.width=8", "logging.tensorboard=false", "run.dir=out"
    )
    found = result(Path("out"))
    assert f"Best overrides: {' '.join(found['best_overrides'])}" in output
    assert not [trial for trial in found["trials"] if trial["error"]]
    assert found["best"]["score"] == max(trial["score"] for trial in found["trials"]) > 0.5
    assert found["store"]["loaded_bytes"] == found["store"]["peak_bytes"] > 3_000_000
    if "seed=1,2" in search:
        assert "optimizer.lr=0.003" in found["best_overrides"]
        assert min(trial["epoch"] for trial in found["trials"]) < 4


@pytest.mark.release
def test_a_killed_search_resumes_without_training_anything_twice(rows):
    typed = [f"data.path={rows}", "data.val_fraction=0.2", "image_size=8", "train.epochs=2", "run.dir=out"]
    typed += ["optimizer.lr=interval(0.001,0.01)", "tune.trials=2", "tune.early_stop=false"]
    process = start("app.tune", *typed)
    wait_until(lambda: list(Path("out").glob("*/result.json")), process)
    process.kill()
    (first,) = [path.parent.absolute() for path in Path("out").glob("*/result.json")]
    recorded, accuracy = (first / "metrics.jsonl").read_text(), result(first)["val_accuracy"]
    command("app.tune", *typed)
    trials = result(Path("out"))["trials"]
    assert (trials[0]["dir"], trials[0]["score"], [trial["epoch"] for trial in trials]) == (
        str(first),
        accuracy,
        [2, 2],
    )
    assert len(list(Path("out").glob("trial-*"))) == 2 and (first / "metrics.jsonl").read_text() == recorded


@pytest.mark.release
@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("model=resnet81", "resnet18"),
        ("optimizer.rate=1", "optimizer: cannot build torch.optim.AdamW"),
        ("model.init_from=gone.pt", "gone.pt"),
    ],
)
def test_a_mistake_in_the_model_is_one_message_and_leaves_the_folder_usable(rows, typed, message):
    run = ["app.train", f"data.path={rows}", "image_size=8", "train.max_steps=2", "scale.workers=2", "run.dir=out"]
    output = command(*run, typed, status=1)
    assert output.splitlines()[-1].startswith("error: ") and message in output.splitlines()[-1]
    assert output.count("error: ") == 1 and "Traceback" not in output
    assert "Trained to step 2" in command(*run, "engine=local")


@pytest.mark.release
def test_a_users_objective_is_built_once_and_in_the_working_directory(rows):
    Path("mine.py").write_text(
        "from train.objectives.classify import Classifier\n"
        "class Noting(Classifier):\n"
        "    def __init__(self, *arguments):\n"
        "        super().__init__(*arguments)\n"
        "        open('built', 'x').close()\n"
    )
    run = [f"data.path={rows}", "image_size=8", "train.max_steps=2", "scale.workers=2"]
    assert "Trained to step 2" in command("app.train", *run, "task.objective._target_=mine.Noting")
    assert Path("built").exists()


@pytest.mark.release
def test_nothing_outlives_a_script_that_has_trained_on_a_private_ray(rows):
    Path("script.py").write_text(
        "import psutil\n"
        "from headrace.config.compose import load_settings\n"
        "from train.state.run_dir import RunDir\n"
        "from train.workflows.fit import train\n"
        f"settings = load_settings(['data.path={rows}', 'image_size=8', 'train.max_steps=2'])\n"
        "train(settings, RunDir(settings), lambda event: None)\n"
        "print(*(process.pid for process in psutil.Process().children(recursive=True)))\n"
    )
    left = [int(pid) for pid in command("script", stderr=None).split()]
    assert len(left) > 2 and not alive(psutil.Process(pid) for pid in left if psutil.pid_exists(pid))


@pytest.mark.release
def test_the_bench_reports_speed_start_up_and_the_models_ceiling():
    output = command("app.bench", "train.epochs=1", "scale.workers=2", "run.dir=out")
    found = result(Path("out"))
    assert found["samples"] == 5952
    assert min(found[key] for key in ("samples_per_second", "first_batch_seconds", "model_samples_per_second")) > 0
    assert f"About {found['cores_for_model']} CPU core(s) would feed it" in output
