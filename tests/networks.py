"""A private network for the tests that start a Ray cluster."""

import importlib.util
import os
import shutil
import subprocess

import pytest


def loopback_only():
    """A prefix for a command. Its processes have no other network, and all end when it does."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = 'ip link set lo up && exec "$@"'
    prefix = ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script, "sh"]
    if importlib.util.find_spec("ray") is None:
        problem = "Ray is not installed"
    elif not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        problem = "unshare and ip cannot make a private network here"
    else:
        return prefix
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(problem)
