"""A worker that becomes torchrun's agent. Each rank that it starts serves the parent as a worker does."""

import os
import signal
import socket
import sys
from multiprocessing.connection import Connection

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from torchgauge.workers import serving

_HOST, _MONITOR_S = "127.0.0.1", 0.25


def launch(ranks: int, address: str) -> dict[int, int]:
    """Returns only when ranks have died, with their exit codes. They connect to the socket at `address`."""
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        logs_specs=DefaultLogsSpecs(f"{address}.logs"),
        run_id="torchgauge",
        rdzv_backend="static",
        rdzv_endpoint=f"{_HOST}:{port}",
        rdzv_configs={"rank": 0},
        max_restarts=0,
        monitor_interval=_MONITOR_S,
        start_method="fork" if sys.platform == "linux" else "spawn",
    )
    try:
        elastic_launch(config, _serve)(address)
    except ChildFailedError as error:
        return {rank: failure.exitcode for rank, failure in error.failures.items()}
    return {}


def _serve(address: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the agent's handler would wait for a collective to end
    serving.dump_stacks()  # the launcher has sent them to standard error
    # This rebuilds torch's thread pool after the fork. Autograd's threads would race to, and may abort.
    torch.set_num_threads(torch.get_num_threads())
    ours = socket.socket(socket.AF_UNIX)
    ours.connect(address)
    connection = Connection(ours.detach())
    connection.send((int(os.environ["RANK"]), os.getpid()))
    serving.answer(connection, os.path.dirname(address))
