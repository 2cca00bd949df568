"""Fine-tuning real models beside TRL's `SFTTrainer`: real tokens a second, and peak memory.

Both sides get the same chats, of log-normal length, with the loss on the answers. Both train in float32 with fused
AdamW, clipping at 1, and no activation checkpointing. Neither saves a checkpoint.
"""

import argparse
import importlib.util
import json
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import report
from benchmarks.slices import logging_hooks, race

CHAT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
LORA = dict(
    r=8, lora_alpha=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
)
JOBS = {"full": (CHAT, None), "lora": (CHAT, LORA), "vision": (VISION, LORA)}
OPTIMIZER = dict(lr=1e-5, weight_decay=0.0)
ENDLESS = 10**6
IMAGE_SIZE = dict(longest_edge=512)
WORDS = ["the", "of", "and", "to", "in", "is", "that", "it", "was", "for", "on", "are", "as", "with", "they", "at"]


def random_text(draws, median, longest=400):
    """Words of a log-normal number."""
    return " ".join(draws.choice(WORDS, min(int(draws.lognormal(np.log(median), 0.8)) + 1, longest)))


def write_chats(folder, job, capacity, count=400):
    """Questions have a median of 40 words and answers one of 60. In `vision`, every other chat has an image."""
    from PIL import Image

    draws = np.random.default_rng(0)
    longest = min(400, capacity * 2 // 5)  # So that a question and its answer fit in a pack.
    records = []
    for number in range(count):
        question = random_text(draws, 40, longest)
        answer = random_text(draws, 60, longest)
        record = dict(prompt=[dict(role="user", content=question)], completion=[dict(role="assistant", content=answer)])
        if job == "vision":
            record["images"] = [f"{folder}/{number}.jpg"] * (number % 2)
            for path in record["images"]:
                Image.fromarray(draws.integers(0, 256, (240, 320, 3), dtype=np.uint8)).save(path)
        records.append(record)
    Path(folder, "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return records


def pimm_parts(folder, job, capacity):
    """The configs of the model and of the dataset."""
    write_chats(folder, job, capacity)
    name, lora = JOBS[job]
    model, encoder = dict(type="HuggingFaceCausalLM", pretrained=name, lora=lora), dict(tokenizer=name)
    if job == "vision":
        model |= dict(type="HuggingFaceVisionLanguageModel", freeze=["vision_model"])
        encoder = dict(processor=dict(type="AutoProcessor", name=name, size=IMAGE_SIZE))
    return model, dict(type="JsonConversations", path=f"{folder}/chats.jsonl", encoder=encoder)


def pimm_settings(folder, job, capacity):
    model, chats = pimm_parts(folder, job, capacity)
    return dict(
        seed=0,
        max_iter=ENDLESS,
        batch_size=1,
        num_worker=0,
        clip_grad=1.0,
        model=model,
        optimizer=dict(type="AdamW", fused=True, **OPTIMIZER),
        data=dict(train=chats, packing=dict(capacity=capacity, cache=False)),
    )


def run_pimm(job, capacity, save_every, folder, end_step):
    from pimm.config import make_config
    from pimm.engines.train import build_trainer

    def after_step(trainer):
        end_step(sum(trainer.comm_info["input_dict"]["layout"].lengths) / 1000)

    changes = dict(save_path=f"{folder}/run", device="cpu", hooks=logging_hooks(after_step, save_every))
    build_trainer(make_config(pimm_settings(folder, job, capacity) | changes)).train()


def run_trl(job, capacity, packing, folder, end_step):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    name, lora = JOBS[job]
    is_vision, tokens = job == "vision", []
    dataset = datasets.Dataset.from_list(write_chats(folder, job, capacity))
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
            end_step(tokens[-1] / 1000)

    arguments = trl.SFTConfig(
        f"{folder}/run",
        max_steps=ENDLESS,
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
        use_cpu=True,
    )
    auto = transformers.AutoModelForImageTextToText if is_vision else transformers.AutoModelForCausalLM
    adapter = lora and peft.LoraConfig(**lora, exclude_modules=".*vision_model.*" if is_vision else None)
    model = auto.from_pretrained(name, dtype=torch.float32)
    Trainer(
        model, arguments, train_dataset=dataset, processing_class=processor, peft_config=adapter, callbacks=[Clock()]
    ).train()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--capacity", type=int, default=1024, help="tokens in a pack; the default is TRL's")
    parser.add_argument("--steps", type=int, default=2, help="in a round")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--no-padding", action="store_true", help="leave out padding where TRL can pack")
    args = parser.parse_args(argv)
    if importlib.util.find_spec("trl") is None:
        return print("Fine-tuning is skipped: trl is not installed.")
    for job in args.jobs:
        rivals = {} if job == "vision" else {"TRL, packing": partial(run_trl, job, args.capacity, True)}  # Not images.
        if not (rivals and args.no_padding):
            rivals["TRL, padding"] = partial(run_trl, job, args.capacity, False)
        rivals["pimm"] = partial(run_pimm, job, args.capacity, 0)
        seconds, memory = race(rivals, args.rounds, args.steps, warmup=1)
        report(f"Fine-tuning, {job}: 1,000 real tokens, in packs of {args.capacity}", seconds, "2x", speed=True)
        print("  Peak memory: " + "; ".join(f"{rival} {peak:.2f} GB" for rival, peak in memory.items()), flush=True)


if __name__ == "__main__":
    main()
