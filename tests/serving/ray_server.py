"""Runs kvfold serve on a Ray cluster of its own, and kills one of two replicas. Needs a private network."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
scratch, *arguments = sys.argv[1:]
# With this file, the head takes its cloud's name from there and asks no metadata service.
Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
os.environ |= {"HOME": scratch, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# On a busy machine, Ray's processes take longer to start than it waits by default.
os.environ |= {"RAY_raylet_start_wait_time_s": "300", "RAY_worker_register_timeout_seconds": "300"}
os.environ |= {"RAY_agent_register_timeout_ms": "300000"}

import ray  # noqa: E402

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
options = ["--ray", cluster.address_info["gcs_address"], "--replicas", "2", "--port", "8000"]
server = subprocess.Popen([sys.executable, "-m", "kvfold", "serve", *arguments, *options])


def send(path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", 8000, timeout=200)
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
    return connection.getresponse()


def metric(name):
    found = re.findall(rf'kvfold:{name}\{{replica="(.*)"\}} (.*)', send("/metrics").read().decode())
    return {replica: float(value) for replica, value in found}


def wait_for(condition):
    for _ in range(1600):
        assert server.poll() is None
        try:
            if condition():
                return
        except ConnectionError:
            pass
        time.sleep(0.5)
    raise TimeoutError


def chat(number, turns, **fields):
    messages = [{"role": "user", "content": f"Pier {number} opens at six. " * 20}]
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}] * (turns - 1)
    return send("/v1/chat/completions", {"messages": messages, "max_tokens": 4, "temperature": 0} | fields)


def turn(number, turns):
    before, reply = metric("prompt_tokens_total"), json.load(chat(number, turns))
    (replica,) = (name for name, count in metric("prompt_tokens_total").items() if count > before.get(name, 0))
    usage = reply["usage"]
    reused = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
    return {"replica": replica, "answer": reply["choices"][0]["message"]["content"], "reused": reused}


def replicas():
    titles = {child: "".join(child.as_dict(["cmdline"])["cmdline"] or []) for child in psutil.Process().children(True)}
    return [child for child, title in titles.items() if title.startswith("ray::ServeReplica")]


try:
    wait_for(lambda: len(metric("prompt_tokens_total")) == 2)
    report = {name: [turn(number, turns) for number in range(12)] for name, turns in (("first", 1), ("second", 2))}
    endless = {"stream": True, "max_tokens": 1500, "ignore_eos": True}
    chat(0, 1, **endless).close()
    wait_for(lambda: sum(metric("request_cancelled_total").values()) == 1)
    one_of_each = {each["replica"]: number for number, each in enumerate(report["first"])}
    streams = [chat(number, 1, **endless) for number in one_of_each.values()]
    replicas()[0].kill()
    report["endings"] = sorted(stream.read().decode().strip().splitlines()[-1] for stream in streams)
    report["after"] = [json.load(chat(number, 2)) for number in range(12)]
    server.send_signal(signal.SIGTERM)
    report["code"] = server.wait(200)
    report["left"] = len(replicas())
    print(json.dumps(report))
finally:
    server.kill()
    ray.shutdown()
