import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from networks import loopback_only

from kvfold import ray_cluster
from kvfold.batch import cluster
from kvfold.batch.jobs import BatchJob, Document
from kvfold.batch.tasks import plan_tasks
from kvfold.errors import BackendUnavailable


def test_a_job_survives_the_death_of_one_of_two_workers(cli, chat_model, tmp_path):
    prefix, jobs = loopback_only(), tmp_path / "jobs.jsonl"
    rows = [{"text": f"Pier {pier} opens at six. " * 9, "question": f"Why {n}?"} for pier in range(8) for n in range(6)]
    jobs.write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = [str(jobs), "--model", chat_model, "--max-new-tokens", "12", "--batch-size", "2"]
    options += ["--format", "exact"]  # a quantised prefix rounds what follows, and which one is reused is up to chance
    with tempfile.TemporaryDirectory() as scratch:  # short enough for Ray's sockets
        script = [sys.executable, Path(__file__).with_name("ray_job.py"), scratch, tmp_path / "ray.jsonl"]
        command = [*prefix, *script, *options, "--store", tmp_path / "store"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["code"] == 0, done.stderr
    assert report["address"].startswith("127.0.0.1:")
    assert 0 < report["lines_at_kill"] < len(rows)
    assert "A Ray worker was lost" in done.stderr
    assert "48 answered, 0 failed" in done.stderr
    assert any(path.is_file() for path in (tmp_path / "store").rglob("*"))
    assert cli("batch", *options, "--no-store", "--output", tmp_path / "here.jsonl")[0] == 0
    assert (tmp_path / "ray.jsonl").read_text() == (tmp_path / "here.jsonl").read_text()


def test_an_address_where_nothing_listens_fails_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace())
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(BackendUnavailable, match="No Ray cluster answers"):
            ray_cluster.connect(f"127.0.0.1:{silent.getsockname()[1]}")
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"


def scheduled(documents, dies, store=None):
    """The scheduler over a stand-in for Ray, whose calls finish in order. Returns the outcomes and the calls."""
    calls = []

    def new_actor(recipe):
        def remote(text, questions, paths):
            calls.append((id(actor), text, tuple(questions)))
            return len(calls) - 1

        actor = SimpleNamespace(answer=SimpleNamespace(remote=remote))
        return actor

    def get(call):
        _, text, questions = calls[call]
        if dies(text):
            raise ConnectionError("gone")
        return [{"answer": text + question} for question in questions], []

    errors = SimpleNamespace(RayError=ConnectionError)
    ray = SimpleNamespace(wait=lambda refs, timeout: (refs[:1], refs[1:]), get=get, kill=id, exceptions=errors)
    jobs = [BatchJob(0, None, str(n), Document(text, text), key=f"{text}{n}") for text in documents for n in range(5)]
    schedule = cluster._Schedule(
        ray, SimpleNamespace(remote=new_actor), SimpleNamespace(store=store), plan_tasks(jobs, 1)
    )
    return sorted((job.key, *outcome.items()) for finished in schedule.run(2) for job, outcome in finished), calls


@pytest.mark.parametrize(("store", "readers"), [(None, 1), ("shared", 2)])
def test_workers_share_a_document_only_through_a_store(store, readers):
    outcomes, calls = scheduled("a", lambda text: False, store)
    assert outcomes == [(f"a{n}", ("answer", f"a{n}")) for n in range(5)]
    assert len({actor for actor, text, _ in calls if text}) == readers


def test_a_batch_that_kills_every_worker_becomes_an_error():
    with pytest.warns(UserWarning, match="was lost"):
        outcomes, _ = scheduled("abc", lambda text: text == "b", "shared")
    assert [kind for _, (kind, _) in outcomes] == ["answer"] * 5 + ["error"] * 5 + ["answer"] * 5


def test_workers_that_cannot_start_stop_the_job():
    with pytest.warns(UserWarning, match="was lost"), pytest.raises(BackendUnavailable, match="cannot start"):
        scheduled("a", lambda text: True)
