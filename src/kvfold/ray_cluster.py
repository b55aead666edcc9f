"""Joins a Ray cluster, and shares its processors out among workers."""

import logging
import os
import socket
from importlib import import_module
from typing import Any

from kvfold.errors import BackendUnavailable, InvalidInput, first_line


def connect(address: str) -> Any:
    # Ray's head process asks cloud metadata services where it runs, so kvfold never starts one.
    if address.strip() in ("", "local") or (address, os.environ.get("RAY_ADDRESS")) == ("auto", "local"):
        raise InvalidInput(
            "--ray joins a running cluster. Start one with ray start --head, and give HOST:PORT or auto."
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address.rpartition(":")[0] in ("127.0.0.1", "localhost", "[::1]"):
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # or Ray looks for an outward address
    try:
        ray = import_module("ray")
    except ImportError as error:
        raise BackendUnavailable('--ray needs Ray. Run pip install ".[ray]" in a clone, or pip install ray.') from error
    _check_listening(address)
    try:
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises several kinds, and a version mismatch as a plain RuntimeError
        raise BackendUnavailable(f"Cannot join the Ray cluster at {address}: {cause_of(error)}.") from error
    return ray


def _check_listening(address: str) -> None:
    """Ray itself would retry for many minutes."""
    if address == "auto" or "://" in address:
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise BackendUnavailable(f"No Ray cluster answers at {address}. Give its head's HOST:PORT, or auto.") from error


def share_out(nodes: list[dict[str, float]], workers: int | None, device: str) -> tuple[int, dict[str, int]]:
    """The number of workers and what each reserves. Ray gives a worker as many threads as it has CPUs."""
    if (device == "auto" or device.startswith("cuda")) and (gpus := sum(int(node.get("GPU", 0)) for node in nodes)):
        return workers or gpus, {"num_gpus": 1, "num_cpus": 1}
    cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
    count = workers or len(cpus)
    return count, {"num_cpus": max(min(cpus) // -(-count // len(cpus)), 1)}


def cause_of(error: BaseException) -> str:
    return first_line(getattr(error, "cause", None) or error)
