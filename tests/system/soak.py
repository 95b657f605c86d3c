"""Kills processes and nodes at random under one run, and checks it against an unbroken one.

python -m tests.system.soak [SEED] [KILLS]
"""

import os
import random
import secrets
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from tests.support.clusters import ACTOR, RANK, STORE, STREAM, Nodes, Run, kill
from tests.support.tables import photo_table

VICTIMS = [ACTOR, ACTOR, STORE, STREAM, RANK, "CPU node", "trainer's node", "driver"]


def strike(victim, nodes, run, rng):
    if victim == "driver":
        run.process.kill()
        run.process.wait()
        run.start(nodes)
    elif victim.endswith("node"):
        nodes.kill(rng.choice(nodes.cpu if victim == "CPU node" else nodes.trainers))
        nodes.resize(cpu=2, trainers=2)
    else:
        run.wait_for(lambda: nodes.processes(victim))
        kill([rng.choice(nodes.processes(victim))])


def soak(folder, seed, kills):
    """Each kill comes 5 to 25 steps past the furthest so far, wherever in its step the run then is."""
    rng, rows, struck = random.Random(seed), photo_table(folder / "rows", rows=260), Counter()
    typed = ["scale.workers=2", f"train.epochs={kills + 10}"]
    with closing(Nodes()) as nodes:
        nodes.resize(cpu=2, trainers=2)
        unbroken = Run(folder / "unbroken", rows, *typed).start(nodes).finish(seconds=900)
        run, began = Run(folder / "struck", rows, *typed, "+task.objective.pause=0.1").start(nodes), time.monotonic()
        for victim in rng.choices(VICTIMS, k=kills):
            due = run.furthest_step() + rng.randint(5, 25)
            run.wait_for(lambda due=due: time.sleep(0.1) or run.furthest_step() >= due)
            print(f"{time.monotonic() - began:4.0f} s, step {due}: {victim}", flush=True)
            strike(victim, nodes, run, rng)
            struck[victim] += 1
        (run.folder / "hurry").touch()
        run.finish(seconds=900).assert_as(unbroken)
    again = len(run.seen()) // 2 - len(unbroken.seen()) // 2
    print(f"Same rows, pixels and weights after {dict(struck)}; {again} of {len(unbroken.seen()) // 2} steps redone.")


if __name__ == "__main__":
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    seed, kills = (*map(int, sys.argv[1:]), *(0, 100)[len(sys.argv) - 1 :])
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), seed, kills)
