"""A private network, and a Ray cluster that runs only inside one."""

import atexit
import importlib.util
import os
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
import pytest


def loopback_only():
    """A prefix for a command. Its processes have no other network, and all end when it does."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = 'ip link set lo up && exec "$@"'
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])  # the first is for this module
    prefix = ["env", f"PYTHONPATH={os.pathsep.join(paths)}"]
    prefix += ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script, "sh"]
    if importlib.util.find_spec("ray") is None:
        problem = "Ray is not installed"
    elif not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        problem = "unshare and ip cannot make a private network here"
    else:
        return prefix
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(problem)


def start_cluster(scratch):
    """Returns its address."""
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
    # With this file, the head takes its cloud's name from there and asks no metadata service.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ |= {"HOME": scratch, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # On a busy machine, Ray's processes take longer to start than it waits by default.
    os.environ |= {"RAY_raylet_start_wait_time_s": "300", "RAY_worker_register_timeout_seconds": "300"}
    os.environ |= {"RAY_agent_register_timeout_ms": "300000"}
    import ray

    # Unlike `ray start`, ray.init() does not report that reporting is off.
    cluster = ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        object_store_memory=80 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=scratch,
    )
    atexit.register(ray.shutdown)
    return cluster.address_info["gcs_address"]


def titles():
    """Of this process's descendants. Ray puts what a worker does in its title."""
    return {child: "".join(child.as_dict(["cmdline"])["cmdline"] or []) for child in psutil.Process().children(True)}
