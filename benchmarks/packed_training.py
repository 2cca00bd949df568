"""Real tokens per second of packed against padded batches, on log-normal lengths.

Each rival is a whole run of the trainer over the same samples, with about the same number of samples a step. Building
it, which includes measuring and packing the lengths, is timed too.
"""

import argparse
import io
import tempfile
from contextlib import redirect_stdout
from importlib.util import find_spec

import numpy as np
import torch

from benchmarks.harness import compare, report
from pimm.config import make_config
from pimm.engines.train import build_trainer

VOCABULARY, LONGEST, SAMPLES_A_STEP = 1024, 1024, 16


class Sequences:
    def __init__(self, size):
        draws = np.random.default_rng(0)
        self.lengths = draws.lognormal(4.0, 1.0, size).clip(2, LONGEST).astype(int)
        self.tokens = [torch.from_numpy(draws.integers(VOCABULARY, size=length)) for length in self.lengths]

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"input_ids": self.tokens[index]}


def models(width, depth):
    """For each model, its config for padded and for packed batches. Padded, Llama runs on its own attention."""
    ours = dict(type="SmallVisionLanguageModel", vocab_size=VOCABULARY, width=width, depth=depth, heads=width // 32)
    yield "SmallVisionLanguageModel", ours, ours
    if find_spec("transformers"):
        sizes = dict(hidden_size=width, intermediate_size=3 * width, num_attention_heads=width // 32)
        config = dict(model_type="llama", vocab_size=VOCABULARY, num_hidden_layers=depth, **sizes)
        llama = dict(type="HuggingFaceCausalLM", config=config)
        yield "Hugging Face Llama", llama | dict(packed=False), llama


def run(args, model, batch_size, packing):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        train = dict(type="benchmarks.packed_training.Sequences", size=args.samples)
        data = dict(train=train, collate="TokenCollator", packing=packing)
        settings = dict(save_path=folder, seed=0, epoch=1, batch_size=batch_size, num_worker=0, device=args.device)
        precision = dict(enable_amp=args.device == "cuda", amp_dtype="bfloat16")
        trainer = build_trainer(
            make_config(dict(model=model, data=data, optimizer=dict(type="AdamW", lr=1e-3), **settings, **precision))
        )
        trainer.train()
        assert trainer.samples_seen == args.samples


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--samples", type=int, default=12 * SAMPLES_A_STEP, help=f"a multiple of {SAMPLES_A_STEP}")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    lengths = Sequences(args.samples).lengths
    packing = dict(capacity=max(int(lengths.mean() * SAMPLES_A_STEP), LONGEST), cache=False)
    print(f"\n{lengths.sum():,} real tokens a run; median length {np.median(lengths):.0f}, longest {lengths.max()}")
    for name, padded, packed in models(args.width, args.depth):
        rivals = {
            f"padded, {SAMPLES_A_STEP} samples a step": lambda model=padded: run(args, model, SAMPLES_A_STEP, None),
            f"packed, {packing['capacity']} tokens a step": lambda model=packed: run(args, model, 1, packing),
        }
        report(f"Real tokens per second: {name}", compare(rivals, args.rounds), "2x", speed=True)


if __name__ == "__main__":
    main()
