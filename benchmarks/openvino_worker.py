"""Runs in OpenVINO's own environment, for `peer_engines.py`: `FOLDER PROPERTIES`, then a JSON request on each line."""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai


class Clock(genai.StreamerBase):
    def __init__(self) -> None:
        super().__init__()
        self.times = [time.perf_counter()]

    def write(self, token: int) -> genai.StreamingStatus:
        self.times.append(time.perf_counter())
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


def main() -> None:
    pipeline = genai.LLMPipeline(sys.argv[1], "CPU", **json.loads(sys.argv[2]))
    for line in sys.stdin:
        prompt, count = json.loads(line)
        config, clock = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True), Clock()
        pipeline.generate(openvino.Tensor(np.array([prompt], np.int64)), config, clock)
        print(json.dumps(np.diff(clock.times).tolist()), flush=True)


if __name__ == "__main__":
    main()
