"""Runs kvfold batch on a Ray cluster of its own, and kills one of two workers in mid-job. Needs a private network.

The kill follows the job's own steps and not the clock: either worker may finish the job before the other has started.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from networks import start_cluster


def job(output, arguments):
    from kvfold.batch.cluster import _Schedule
    from kvfold.cli import main

    hand_out = _Schedule._hand_out

    def kill_the_first_that_has_answered(self):
        lines = Path(output).read_bytes().count(b"\n")
        if not lines:
            yield from hand_out(self)
            return
        _Schedule._hand_out, slot = hand_out, self._idle[-1]
        worker = self._ray.get(slot.actor.__ray_call__.remote(lambda _: os.getpid()))
        os.kill(worker, signal.SIGSTOP)
        yield from hand_out(self)
        assert slot.running is not None
        os.kill(worker, signal.SIGKILL)
        print(json.dumps({"lines_at_kill": lines}), file=sys.__stdout__, flush=True)

    _Schedule._hand_out = kill_the_first_that_has_answered
    main(["batch", *arguments, "--output", output, "--workers", "2"])


scratch, output, *arguments = sys.argv[1:]
if not scratch:
    job(output, arguments)
address = start_cluster(scratch)
done = subprocess.run([sys.executable, __file__, "", output, *arguments, "--ray", address], stdout=subprocess.PIPE)
print(json.dumps(json.loads(done.stdout or "{}") | {"address": address, "code": done.returncode}))
