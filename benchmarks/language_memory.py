"""Estimates the GPU memory of the language starters, without a GPU.

Each starter takes two steps on the CPU, with the settings that it chooses on a GPU. Matrix products and attention give
zeros, which saves their time. The figure is the peak of all live tensors. It leaves out CUDA's context, the kernels'
workspaces and the allocator's slack.
"""

import argparse
import math
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.live_bytes import LiveBytes
from pimm import cli
from pimm.config import load_config
from pimm.engines.train import build_trainer

STARTERS = ("chat", "preference", "vision-language")
FEWEST_RECORDS = 60  # To fill two packs.
PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


class LiveTensors(LiveBytes, TorchDispatchMode):
    """Follows the bytes of the tensors that operations take or give."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in PRODUCTS:
            left, right = args[-2:]
            result = left.new_zeros(len(left), right.shape[1])
        elif function is ATTENTION:
            result = torch.zeros_like(args[0]), torch.zeros(args[0].shape[:-1])
        else:
            result = function(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves((args, result))):
            self.add(tensor.untyped_storage())
        return result


def estimate(starter, options, folder):
    """The capacity of a pack, and the peak in GB."""
    cli.main(["init", f"{folder}/job", "--task", starter])
    records = Path(folder, "job/train.jsonl")
    lines = records.read_text().splitlines()
    records.write_text("\n".join(lines * math.ceil(FEWEST_RECORDS / len(lines))))
    with patch("pimm.config.has_gpu", return_value=True), patch("pimm.config.has_bfloat16", return_value=True):
        cfg = load_config(f"{folder}/job/config.py", [f"save_path={folder}/run", "max_iter=2", *options])
    cfg.update(device="cpu", num_worker=0, evaluate=False, hooks=[])
    trainer = build_trainer(cfg)
    with LiveTensors() as memory:
        trainer.train()
    return cfg.data.packing.min_capacity, memory.peak / 1e9


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starters", nargs="+", choices=STARTERS, default=STARTERS)
    parser.add_argument("--options", nargs="+", default=[], help="changes to the starters, such as lora=None")
    args = parser.parse_args(argv)
    for starter in args.starters:
        with tempfile.TemporaryDirectory() as folder:
            capacity, peak = estimate(starter, args.options, folder)
        print(f"Estimate for the {starter} starter, in packs of {capacity}: {peak:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
