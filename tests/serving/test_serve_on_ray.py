import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from networks import loopback_only


@pytest.mark.slow
def test_conversations_keep_their_replica_and_survive_its_death(chat_model, tmp_path):
    with tempfile.TemporaryDirectory() as scratch:  # short enough for Ray's sockets
        script = [sys.executable, Path(__file__).with_name("ray_server.py"), scratch]
        command = [*loopback_only(), *script, "--model", chat_model, "-s", "exact", "--store", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert len({each["replica"] for each in report["first"]}) == 2
    for first, second, after in zip(report["first"], report["second"], report["after"], strict=True):
        assert first["replica"] == second["replica"]
        assert second["reused"] > 0.8
        assert after["choices"][0]["message"]["content"] == second["answer"]
        assert after["usage"]["prompt_tokens_details"]["cached_tokens"] > 0.8 * after["usage"]["prompt_tokens"]
    assert report["endings"][0] == "data: [DONE]"
    assert "was lost" in report["endings"][1]
    assert (report["code"], report["left"]) == (0, 0), done.stderr
