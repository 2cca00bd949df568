"""`python -m benchmarks` runs them all, each in a process of its own. `python -m benchmarks NAME [FLAGS]` runs one."""

import os
import platform
import subprocess
import sys
from importlib.metadata import version

NAMES = (
    *("segmentation_job", "chat_job", "video_job"),
    *("step", "loader", "startup", "ranks", "checkpoint", "big_model", "validation", "ema", "transforms", "ptv3"),
    *("packing", "packed_training", "fine_tuning", "preferences", "quantized", "shards", "storage", "clips", "replay"),
    *("scans", "sonata", "instances", "language_memory"),
    *("diffusion_memory", "report", "growth", "crash"),
)
# These train a model to an accuracy, and run only by name.
EXPERIMENTS = ("echoing", "digit_samples", "scan_accuracy", "pretraining")


def main(argv):
    if argv and argv[0] not in (*NAMES, *EXPERIMENTS, "plot"):
        sys.exit(f"{__doc__}\nNames: {', '.join((*NAMES, *EXPERIMENTS, 'plot'))}")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, torch {version('torch')}")
    commands = [argv] if argv else [[name] for name in NAMES]
    failed = []
    for name, *flags in commands:
        sys.stdout.flush()
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *flags]).returncode:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
