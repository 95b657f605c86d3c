"""A Ray cluster of several nodes on this machine's loopback, for trying things out and for tests."""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray.cluster_utils import Cluster

from headrace.errors import HeadraceError
from pipelines.cluster import session
from pipelines.cluster.nodes import ROLE


class LocalCluster:
    """Starts a head that offers no CPU, to which nodes can be added. With `port=0`, it listens on any free port.

    `cpus` is the default for each added node, and `object_store_bytes` for the head too.
    """

    def __init__(self, *, port: int, cpus: int, object_store_bytes: int, **head_options: Any) -> None:
        self._options = {"num_cpus": cpus, "object_store_memory": object_store_bytes}
        try:
            with socket.create_server(("127.0.0.1", port)) as probe:
                port = probe.getsockname()[1]
        except OSError as error:
            raise HeadraceError(f"cluster.port={port} cannot be used: {error.strerror}. Give another.") from None
        _share_token()
        head = {"num_cpus": 0, "include_dashboard": False, "gcs_server_port": port, **head_options}
        with session.private_head():
            self._cluster = Cluster(initialize_head=True, head_node_args=self._options | head)
        self.address: str = self._cluster.address

    @property
    def nodes(self) -> list[Any]:
        return self._cluster.list_all_nodes()

    def add_node(self, *, trains: bool, **options: Any) -> Any:
        """Starts a node that is labelled for the ranks if `trains`, and for the pool otherwise."""
        with session.on_loopback():
            return self._cluster.add_node(**self._options | options, labels={ROLE: "train" if trains else "data"})

    def remove_node(self, node: Any, *, with_notice: bool) -> None:
        """Ends a node: gracefully if `with_notice`, and otherwise by killing it."""
        self._cluster.remove_node(node, allow_graceful=with_notice)

    def close(self) -> None:
        self._cluster.shutdown()


def _share_token() -> None:
    """Uses Ray's default token file, creating it if need be, so that the user's other shells may connect."""
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        path = Path.home() / ".ray" / "auth_token"
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(mode=0o600, exist_ok=False)
            path.write_text(secrets.token_hex(32))
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(path)
