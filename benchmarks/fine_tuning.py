"""Fine-tuning real models beside TRL's `SFTTrainer`: real tokens a second, and peak memory.

Both sides get the same chats, of log-normal length, with the loss on the answers. Both train in float32 with fused
AdamW, clipping at 1, and no activation checkpointing. Each is a process, and they take turns step by step.
"""

import argparse
import importlib.util
import json
import multiprocessing
import resource
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import compare, quiet_folder, report

CHAT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
LORA = dict(
    r=8, lora_alpha=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
)
JOBS = {"full": (CHAT, None), "lora": (CHAT, LORA), "vision": (VISION, LORA)}
OPTIMIZER = dict(lr=1e-5, weight_decay=0.0)
IMAGE_SIZE = dict(longest_edge=512)
WORDS = ["the", "of", "and", "to", "in", "is", "that", "it", "was", "for", "on", "are", "as", "with", "they", "at"]


def write_chats(folder, job, count=400):
    """Questions have a median of 40 words and answers one of 60. In `vision`, every other chat has an image."""
    from PIL import Image

    draws, records = np.random.default_rng(0), []
    for number in range(count):
        question, answer = (
            " ".join(draws.choice(WORDS, min(int(draws.lognormal(np.log(median), 0.8)) + 1, 400)))
            for median in (40, 60)
        )
        record = dict(prompt=[dict(role="user", content=question)], completion=[dict(role="assistant", content=answer)])
        if job == "vision":
            record["images"] = [f"{folder}/{number}.jpg"] * (number % 2)
            for path in record["images"]:
                Image.fromarray(draws.integers(0, 256, (240, 320, 3), dtype=np.uint8)).save(path)
        records.append(record)
    Path(folder, "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return records


def run_pimm(folder, job, capacity, steps, end_step):
    from pimm import HookBase
    from pimm.config import make_config
    from pimm.engines.train import build_trainer

    class Clock(HookBase):
        def after_step(self):
            end_step(sum(self.trainer.comm_info["input_dict"]["layout"].lengths))

    name, lora = JOBS[job]
    model, encoder = dict(type="HuggingFaceCausalLM", pretrained=name, lora=lora), dict(tokenizer=name)
    if job == "vision":
        model |= dict(type="HuggingFaceVisionLanguageModel", freeze=["vision_model"])
        encoder = dict(processor=dict(type="AutoProcessor", name=name, size=IMAGE_SIZE))
    chats = dict(type="JsonConversations", path=f"{folder}/chats.jsonl", encoder=encoder)
    settings = dict(save_path=f"{folder}/run", seed=0, max_iter=steps, batch_size=1, num_worker=0, clip_grad=1.0)
    parts = dict(
        model=model,
        optimizer=dict(type="AdamW", fused=True, **OPTIMIZER),
        data=dict(train=chats, packing=dict(capacity=capacity, cache=False)),
        hooks=[dict(type="IterationTimer"), dict(type="InformationWriter"), dict(type=Clock)],
    )
    build_trainer(make_config(settings | parts)).train()


def run_trl(folder, job, capacity, steps, end_step, records, packing):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    name, lora = JOBS[job]
    is_vision, tokens = job == "vision", []
    dataset = datasets.Dataset.from_list(records)
    processor = transformers.AutoProcessor.from_pretrained(name, **(dict(size=IMAGE_SIZE) if is_vision else {}))
    if is_vision:
        dataset = dataset.cast_column("images", datasets.List(datasets.Image()))

    class Trainer(trl.SFTTrainer):
        def training_step(self, model, inputs, *args, **kwargs):
            mask = inputs.get("attention_mask")
            tokens.append(inputs["input_ids"].numel() if mask is None else int(mask.sum()))
            return super().training_step(model, inputs, *args, **kwargs)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            end_step(tokens[-1])

    arguments = trl.SFTConfig(
        f"{folder}/run",
        max_steps=steps,
        packing=packing,
        max_length=None if is_vision else capacity,
        per_device_train_batch_size=1 if packing else capacity // 180,  # About as many real tokens as a pack holds.
        learning_rate=OPTIMIZER["lr"],
        weight_decay=OPTIMIZER["weight_decay"],
        optim="adamw_torch_fused",
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
    )
    auto = transformers.AutoModelForImageTextToText if is_vision else transformers.AutoModelForCausalLM
    adapter = lora and peft.LoraConfig(**lora, exclude_modules=".*vision_model.*" if is_vision else None)
    model = auto.from_pretrained(name, dtype=torch.float32)
    Trainer(
        model, arguments, train_dataset=dataset, processing_class=processor, peft_config=adapter, callbacks=[Clock()]
    ).train()


def serve(rival, job, capacity, steps, parent):
    """Train, and after each step send its seconds for 1,000 real tokens and the peak memory in GB, and wait."""
    start = time.perf_counter()

    def end_step(tokens):
        nonlocal start
        seconds = 1000 * (time.perf_counter() - start) / tokens
        parent.send((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20))
        parent.recv()
        start = time.perf_counter()

    with quiet_folder() as folder:
        records = write_chats(folder, job)
        if rival == "pimm":
            run_pimm(folder, job, capacity, steps, end_step)
        else:
            run_trl(folder, job, capacity, steps, end_step, records, packing=rival == "TRL, packing")


def measure(rivals, job, capacity, rounds):
    """Each rival's seconds in each round, after a first step that is not timed, and its peak memory."""
    context, pipes, processes, memory = multiprocessing.get_context("spawn"), {}, [], {}
    for rival in rivals:
        pipes[rival], end = context.Pipe()
        processes.append(context.Process(target=serve, args=(rival, job, capacity, rounds + 1, end), daemon=True))
        processes[-1].start()
        end.close()

    def step(rival):
        pipes[rival].send(None)
        seconds, memory[rival] = pipes[rival].recv()
        return seconds

    for pipe in pipes.values():
        pipe.recv()
    seconds = compare({rival: partial(step, rival) for rival in rivals}, rounds, warmup=0)
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(None)
        process.join()
    return seconds, memory


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--capacity", type=int, default=1024, help="tokens in a pack; the default is TRL's")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--no-padding", action="store_true", help="leave out padding where TRL can pack")
    args = parser.parse_args(argv)
    if importlib.util.find_spec("trl") is None:
        return print("Fine-tuning is skipped: trl is not installed.")
    for job in args.jobs:
        theirs = ["TRL, packing"] if args.no_padding else ["TRL, packing", "TRL, padding"]
        theirs = ["TRL, padding"] if job == "vision" else theirs  # TRL does not pack images.
        seconds, memory = measure([*theirs, "pimm"], job, args.capacity, args.rounds)
        report(f"Fine-tuning, {job}: 1,000 real tokens, in packs of {args.capacity}", seconds, "2x", speed=True)
        print("  Peak memory: " + "; ".join(f"{rival} {peak:.2f} GB" for rival, peak in memory.items()), flush=True)


if __name__ == "__main__":
    main()
