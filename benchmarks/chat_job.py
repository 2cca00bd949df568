"""Fine-tuning SmolLM2-135M on chats: pimm beside a hand-written loop, and beside TRL's `SFTTrainer` with packing.

The job is that of `fine_tuning`. Here pimm also saves a checkpoint in every round. The loop logs and saves nothing,
and has pimm's model, dataset and packs.
"""

import argparse
import importlib.util
from functools import partial

import torch

from benchmarks.fine_tuning import OPTIMIZER, pimm_parts, run_pimm, run_trl
from benchmarks.harness import report
from benchmarks.slices import race


def run_loop(capacity, folder, end_step):
    from pimm import DATASETS, MODELS
    from pimm.datasets.packing import build_packing

    model_config, chats_config = pimm_parts(folder, "full", capacity)
    model = MODELS.build(model_config)
    chats = DATASETS.build(chats_config)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **OPTIMIZER)
    order = build_packing(dict(capacity=capacity, cache=False), chats, chats.encoder, 0).order()
    for pack in order.slots(0, 0, len(order)):
        batch = chats.encoder.collate_packs([[chats[index] for index in pack]])
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        end_step(sum(batch["layout"].lengths) / 1000)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capacity", type=int, default=1024, help="tokens in a pack; the default is TRL's")
    parser.add_argument("--steps", type=int, default=3, help="in a round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    rivals = {
        "hand-written loop": partial(run_loop, args.capacity),
        "pimm": partial(run_pimm, "full", args.capacity, args.steps),
    }
    if importlib.util.find_spec("trl"):
        rivals["TRL"] = partial(run_trl, "full", args.capacity, True)
    seconds = race(rivals, args.rounds, args.steps).seconds
    report("SmolLM2 chat fine-tuning: time for 1,000 real tokens", seconds, "pimm at most 1.02x", digits=3)


if __name__ == "__main__":
    main()
