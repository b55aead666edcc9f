"""Runs kvfold serve on a Ray cluster of its own, and kills one of two replicas. Needs a private network."""

import http.client
import json
import re
import signal
import subprocess
import sys
import time

from networks import start_cluster, titles

scratch, *arguments = sys.argv[1:]
options = ["--ray", start_cluster(scratch), "--replicas", "2", "--port", "8000"]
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
    return [child for child, title in titles().items() if title.startswith("ray::ServeReplica")]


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
