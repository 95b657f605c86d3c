"""Runs a Ray cluster of several nodes on this machine, on loopback, until Ctrl-C.

headrace cluster cluster.cpu_nodes=3 cluster.trainer_nodes=2
"""

import signal
from contextlib import closing

from app import command
from headrace.config.command_settings import Settings


def main(settings: Settings) -> None:
    from pipelines.cluster.local_cluster import LocalCluster

    config = settings.cluster
    cluster = LocalCluster(port=config.port, cpus=config.cpus_per_node, object_store_bytes=config.object_store_bytes)
    for trains in [False] * config.cpu_nodes + [True] * config.trainer_nodes:
        cluster.add_node(trains=trains)
    print(f"Up: a head, {config.cpu_nodes} CPU node(s) and {config.trainer_nodes} trainer node(s). In another shell:")
    print(f"headrace train ray.address={cluster.address}", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with closing(cluster):
        while True:
            signal.pause()


if __name__ == "__main__":
    command.run(main, __doc__)
