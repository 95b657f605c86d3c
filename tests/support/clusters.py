"""A real cluster of several nodes, training runs on it, and ways to harm both."""

import json
import os
from contextlib import suppress

import psutil

from pipelines.cluster.local_cluster import LocalCluster
from tests.support.processes import start, wait_until
from tests.support.runs import result, train_here, weights

ACTOR, STORE, STREAM, RANK = "ray::MapWorker", "ray::RowStore", "ray::Stream", "ray::RayTrainWorker"


def titled(title, processes):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process] * "".join(process.cmdline()).startswith(title)
    return found


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Nodes:
    def __init__(self, object_store_bytes=200 * 2**20):
        self._cluster = LocalCluster(port=0, cpus=1, object_store_bytes=object_store_bytes)
        self.address, self.cpu, self.trainers = self._cluster.address, [], []

    def resize(self, *, cpu, trainers):
        for own, count in ((self.cpu, cpu), (self.trainers, trainers)):
            while len(own) < count:
                self.add(trains=own is self.trainers)
            while len(own) > count:
                self._cluster.remove_node(own.pop(), with_notice=True)

    def add(self, *, trains, **options):
        (self.trainers if trains else self.cpu).append(node := self._cluster.add_node(trains=trains, **options))
        return node

    def kill(self, node):
        """As when its machine loses power: the workers get no notice."""
        workers = self.processes("ray::", [node])
        self._cluster.remove_node(node, with_notice=False)
        kill(workers)
        (self.cpu if node in self.cpu else self.trainers).remove(node)

    def processes(self, title, nodes=None):
        """The workers whose title starts so, on these nodes or on any."""
        raylets = [psutil.Process(n.all_processes["raylet"][0].process.pid) for n in nodes or self._cluster.nodes]
        return titled(title, [child for raylet in raylets for child in raylet.children(recursive=True)])

    def close(self):
        workers = self.processes("ray::", self._cluster.nodes)
        self._cluster.close()
        kill(workers)


class Run:
    """A run of a `Witness`, which may be started any number of times."""

    STEPS = 120

    def __init__(self, folder, table, *overrides):
        folder.mkdir(exist_ok=True)
        self.folder, self.dir, self.process = folder, folder / "run", None
        self.typed = [f"data.path={table}", "image_size=16", "loader.batch_size=8", "shuffle.window_rows=60"]
        self.typed += [
            "data.filter=id < 240",
            "data.val_filter=id >= 240",
            "train.epochs=4",
            "train.checkpoint_every=7",
        ]
        self.typed += ["loader.ticket_steps=2", "loader.prefetch_tickets=2", "scale.threads=1", "model.args.width=8"]
        self.typed += ["task.objective._target_=tests.support.witness.Witness", f"+task.objective.folder={folder}"]
        self.typed += ["logging.tensorboard=false", f"run.dir={self.dir}", *overrides]

    def in_process(self):
        train_here(self.dir, *self.typed)
        return self

    def start(self, nodes, *overrides):
        address = [f"ray.address={nodes.address}"] if nodes else []
        with (self.folder / "output").open("w") as output:
            self.process = start("app.train", *self.typed, *address, *overrides, env=os.environ, stdout=output)
        return self

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def hold_at(self, step, rank=None):
        """Lets go of any earlier hold."""
        (self.folder / "draft").write_text(json.dumps({"step": step, "rank": rank}))
        (self.folder / "draft").replace(self.folder / "hold")
        return self

    def wait_for(self, condition, seconds=240):
        wait_until(lambda: condition() or self.process.poll() is not None, seconds=seconds)
        assert condition(), self.output

    def run_to(self, step):
        self.hold_at(step).wait_for((self.folder / f"held-{step}").exists)

    def finish(self, status=0, seconds=300):
        self.hold_at(-1)
        return self.wait(status, seconds)

    def wait(self, status, seconds=300):
        try:
            self.process.wait(seconds)
        finally:
            self.process.kill()
            assert self.process.returncode == status, self.output
        return self

    def seen(self):
        path = self.folder / "seen.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def furthest_step(self):
        return max((seen["step"] for seen in self.seen()), default=0)

    def global_batches(self):
        """By step, the row id and pixel digest at each place. Whatever was trained on twice must have been the same."""
        places = {}
        for seen in self.seen():
            for place, row in enumerate(seen["rows"], seen["rank"] * len(seen["rows"])):
                assert places.setdefault((seen["step"], place), row) == row
        return places

    def assert_as(self, unbroken, *, same_weights=True):
        assert self.global_batches() == unbroken.global_batches()
        own, expected = weights(self.dir), weights(unbroken.dir)
        assert own["steps"] == expected["steps"] == result(self.dir)["steps"]
        assert result(self.dir)["val_rows"] == result(unbroken.dir)["val_rows"]
        if same_weights:
            assert [name for name in own if name != "ballast" and not own[name].equal(expected[name])] == []
            assert result(self.dir)["best"] == result(unbroken.dir)["best"]
