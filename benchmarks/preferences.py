"""DPO on SmolLM2-135M beside TRL's `DPOTrainer`: real tokens a second over one epoch, and peak memory.

Both sides get the same pairs and about as many in a step. Both train in float32 with fused AdamW, clipping at 1, and no
activation checkpointing. The time includes all work of the reference model. A pair's real tokens are those of its two
whole sequences, as TRL counts them. TRL pads, since its padding-free mode needs flash attention.
"""

import argparse
import importlib.util
import json
import signal
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.fine_tuning import CHAT, LORA, OPTIMIZER, random_text
from benchmarks.harness import report
from benchmarks.slices import logging_hooks, race

JOBS = {"lora": LORA, "full": None}
TOKENS_A_PAIR = 330


def pairs_of(file, count):
    """The first records of a JSON Lines file in TRL's form, or else generated ones of log-normal length."""
    if file is not None:
        return [json.loads(line) for line in Path(file).read_text().splitlines()[:count]]
    draws = np.random.default_rng(0)
    medians = dict(prompt=40, chosen=60, rejected=60)
    roles = dict(prompt="user", chosen="assistant", rejected="assistant")
    return [
        {key: [dict(role=roles[key], content=random_text(draws, median))] for key, median in medians.items()}
        for _ in range(count)
    ]


def run_pimm(job, pairs, capacity, folder, end_step):
    from pimm.config import make_config
    from pimm.engines.train import build_trainer

    Path(folder, "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    tokens = []
    encoder = dict(type="PreferenceEncoder", tokenizer=CHAT)
    data = dict(
        train=dict(type="JsonConversations", path=f"{folder}/pairs.jsonl", encoder=encoder),
        packing=dict(capacity="auto", min_capacity=capacity),
    )
    cfg = dict(
        save_path=f"{folder}/run",
        seed=0,
        epoch=1,
        batch_size=1,
        num_worker=0,
        clip_grad=1.0,
        device="cpu",
        model=dict(type="HuggingFaceDPO", pretrained=CHAT, lora=JOBS[job]),
        optimizer=dict(type="AdamW", fused=True, **OPTIMIZER),
        data=data,
    )

    def after_step(trainer):
        tokens.append(sum(trainer.comm_info["input_dict"]["layout"].lengths))
        if trainer.global_step == trainer.total_steps:
            end_epoch(end_step, tokens)

    trainer = build_trainer(make_config(cfg | dict(hooks=logging_hooks(after_step, 0))))
    end_step()
    trainer.train()


def run_trl(job, pairs, pairs_a_step, folder, end_step):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    tokens = []

    class Trainer(trl.DPOTrainer):
        def training_step(self, model, inputs, *args, **kwargs):
            tokens.append(int(inputs["attention_mask"].sum()))
            return super().training_step(model, inputs, *args, **kwargs)

    class Clock(transformers.TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            end_epoch(end_step, tokens)

    arguments = trl.DPOConfig(
        f"{folder}/run",
        num_train_epochs=1,
        max_length=None,
        per_device_train_batch_size=pairs_a_step,
        learning_rate=OPTIMIZER["lr"],
        weight_decay=OPTIMIZER["weight_decay"],
        optim="adamw_torch_fused",
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        model_init_kwargs=dict(dtype=torch.float32),
    )
    adapter = JOBS[job] and peft.LoraConfig(**JOBS[job])
    dataset = datasets.Dataset.from_list(pairs)
    trainer = Trainer(CHAT, args=arguments, train_dataset=dataset, peft_config=adapter, callbacks=[Clock()])
    end_step()
    trainer.train()


def end_epoch(end_step, tokens):
    """Report the epoch, and wait for the race to end this process."""
    end_step(sum(tokens) / 1000)
    while True:
        signal.pause()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["lora"])
    parser.add_argument("--pairs", type=int, default=9, help="in the epoch")
    parser.add_argument("--file", help="JSON Lines with prompt, chosen and rejected, in place of generated pairs")
    parser.add_argument("--capacity", type=int, default=1024, help="tokens in a pack")
    parser.add_argument("--pairs-a-step", type=int, help="TRL's batch; by default what a pack holds of generated pairs")
    args = parser.parse_args(argv)
    if importlib.util.find_spec("trl") is None:
        return print("Preferences are skipped: trl is not installed.")
    pairs = pairs_of(args.file, args.pairs)
    pairs_a_step = args.pairs_a_step or max(args.capacity // TOKENS_A_PAIR, 1)
    for job in args.jobs:
        rivals = {
            "TRL": partial(run_trl, job, pairs, pairs_a_step),
            "pimm": partial(run_pimm, job, pairs, args.capacity),
        }
        seconds, memory = race(rivals, rounds=1, steps=1, warmup=1)
        report(f"DPO, {job}: 1,000 real tokens, over {len(pairs)} pairs", seconds, "2x", speed=True)
        print("  Peak memory: " + "; ".join(f"{rival} {peak:.2f} GB" for rival, peak in memory.items()), flush=True)


if __name__ == "__main__":
    main()
