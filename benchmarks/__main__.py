"""`python -m benchmarks` runs them all, each in a process of its own. `python -m benchmarks NAME [FLAGS]` runs one.

Each runs at a short size, of at most two minutes on two cores. Its flags make it larger: see `NAME --help`.
"""

import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version

#: Each benchmark, with the flags of its short size.
SIZES = {
    "segmentation_job": "--steps 3 --rounds 3",
    "chat_job": "--capacity 256 --steps 1 --rounds 2",
    "video_job": "--steps 12 --rounds 2",
    "step": "--steps 1000 --rounds 3",
    "loader": "--epochs 8 --rounds 3",
    "startup": "--rounds 3 --no-peers",
    "ranks": "--steps 1000 --rounds 5",
    "checkpoint": "--rounds 7",
    "big_model": "--layers 4",
    "validation": "--rounds 5",
    "ema": "--rounds 7",
    "transforms": "--rounds 3",
    "ptv3": "",
    "packing": "",
    "packed_training": "",
    "fine_tuning": "--jobs lora --capacity 256 --steps 1 --rounds 2 --no-padding",
    "preferences": "--pairs 5 --capacity 512",
    "quantized": "",
    "shards": "--shards 100",
    "storage": "--samples 768 --rounds 3",
    "clips": "--clips 10 --steps 30 --rounds 3",
    "replay": "--batches 100 --long 10000 --rounds 3",
    "scans": "",
    "sonata": "--points 5000",
    "instances": "",
    "language_memory": "--starters chat",
    "diffusion_memory": "--cases wan --context",
    "report": "--steps 300000",
    "growth": "--steps 5000 --rounds 1",
    "crash": "--kills 10",
}
#: These train a model to an accuracy, or need a GPU. They run only by name.
OTHERS = ("echoing", "digit_samples", "scan_accuracy", "pretraining", "device_steps", "starters")


def main(argv):
    if argv and argv[0] not in (*SIZES, *OTHERS):
        sys.exit(f"{__doc__}\nNames: {', '.join((*SIZES, *OTHERS))}")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, torch {version('torch')}")
    failed = []
    for name in argv[:1] or SIZES:
        sys.stdout.flush()
        started = time.monotonic()
        flags = [*SIZES.get(name, "").split(), *argv[1:]]
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *flags]).returncode:
            failed.append(name)
        print(f"\n{name} took {time.monotonic() - started:.0f} s.")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
