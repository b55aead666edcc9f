"""Runs in OpenVINO's own environment, for `serving.py`: `FOLDER THREADS`, then a JSON batch on each line."""

import json
import sys

import numpy as np
import openvino
import openvino_genai as genai


def main() -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.cache_size, scheduler.max_num_batched_tokens = True, 2, 512
    properties = {"INFERENCE_NUM_THREADS": int(sys.argv[2])}
    pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", properties)
    for line in sys.stdin:
        prompts, count = json.loads(line)
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        results = pipeline.generate(
            [openvino.Tensor(np.array([x], np.int64)) for x in prompts], [config] * len(prompts)
        )
        print(sum(len(result.m_generation_ids[0]) for result in results), flush=True)


if __name__ == "__main__":
    main()
