"""Runs kvfold batch on a Ray cluster of its own, and kills one of two workers in mid-job. Needs a private network."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
scratch, output, *arguments = sys.argv[1:]
# With this file, the head takes its cloud's name from there and asks no metadata service.
Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
os.environ |= {"HOME": scratch, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import ray  # noqa: E402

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
address = cluster.address_info["gcs_address"]
command = [sys.executable, "-m", "kvfold", "batch", *arguments, "--output", output, "--ray", address, "--workers", "2"]
job = subprocess.Popen(command)


def workers():
    """The titles of this cluster's workers. One that is in a call has the method's name in its title."""
    titles = {child: "".join(child.as_dict(["cmdline"])["cmdline"] or []) for child in psutil.Process().children(True)}
    return {child: title for child, title in titles.items() if title.startswith("ray::_RemoteWorker")}


def lines():
    return Path(output).read_bytes().count(b"\n") if Path(output).exists() else 0


try:
    report = {"address": address}
    while job.poll() is None:
        try:
            found = workers() if lines() else {}
        except psutil.NoSuchProcess:
            continue
        if len(found) == 2 and all(title.endswith(".answer") for title in found.values()):
            report["lines_at_kill"] = lines()
            max(found, key=lambda child: sum(child.cpu_times()[:2])).kill()
            break
        time.sleep(0.02)
    print(json.dumps(report | {"code": job.wait()}))
finally:
    job.kill()
    ray.shutdown()
