"""Peak resident memory while a command loads a model with --weights, against the size of the quantised model. Linux."""

import argparse
import re
from pathlib import Path

from kvfold.hf.loading import load_config, load_model, quieten_transformers


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    quieten_transformers()
    load_config(options.model)
    libraries = resident("VmRSS")
    model = load_model(options.model, options.dtype, "cpu", options.weights)
    peak = resident("VmHWM") - libraries
    size = sum({x.data_ptr(): x.nbytes for x in model.state_dict().values()}.values())
    print(f"{options.weights}, {model.dtype}: {size:,} bytes; the peak is {peak:,}, or {peak / size:.2f} times that.")


if __name__ == "__main__":
    main()
