"""Runs kvfold batch on a Ray cluster of its own, and kills one of two workers in mid-job. Needs a private network."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
from networks import start_cluster, titles

scratch, output, *arguments = sys.argv[1:]
address = start_cluster(scratch)
command = [sys.executable, "-m", "kvfold", "batch", *arguments, "--output", output, "--ray", address, "--workers", "2"]
job = subprocess.Popen(command)


def workers():
    """The titles of this cluster's workers. One that is in a call has the method's name in its title."""
    return {child: title for child, title in titles().items() if title.startswith("ray::_RemoteWorker")}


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
