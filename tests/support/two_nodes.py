"""Streams and trains on a cluster of two nodes, joined by `ray.address`. Run as a script, with the table's path."""

import os
import sys

import ray
from ray.cluster_utils import Cluster

from pipelines.streaming.session import private_head
from tests.support.runs import command
from tests.support.tables import assert_same, photos

if __name__ == "__main__":
    with private_head():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        cluster.add_node(num_cpus=1)
        pipe = photos(sys.argv[1], f"ray.address={cluster.address}", "shuffle.window_rows=40", "train.epochs=2")
        feed = pipe.feed()
        for step, batch in enumerate(feed.batches()):
            assert_same(batch, pipe.batch(step))
        counts = ray.get([store.counts.remote() for store in feed.stores.by_node.values()])
        print("steps", step + 1, "read once", [0 < own["loaded_bytes"] == own["held_bytes"] for own in counts])
        ray.shutdown()
        typed = [f"data.path={sys.argv[1]}", f"ray.address={cluster.address}", "image_size=16", "scale.workers=2"]
        print(command("app.train", *typed, "train.epochs=2", "run.dir=out", env=dict(os.environ)))
        cluster.shutdown()
