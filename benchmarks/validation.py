"""A pass of ValLossComputation against a hand-written one, on the held-out digits."""

import argparse
import copy
import logging
import tempfile

import torch
from torch.utils.data import DataLoader

from benchmarks.harness import compare, report
from pimm import HookBase
from pimm.config import load_config
from pimm.datasets import collate_fn
from pimm.engines.train import build_trainer

SIGMAS = [0.002 * 40000 ** (level / 4) for level in (1, 2, 3, 4)]


@torch.no_grad()
def denoiser_by_hand(model, dataset, batch_size):
    model.eval()
    generator, totals = torch.Generator().manual_seed(0), torch.zeros(len(SIGMAS))
    for batch in DataLoader(dataset, batch_size):
        x0, condition = model.get_x0_and_condition(batch)
        noise = torch.randn(x0.shape, generator=generator)
        for level, sigma in enumerate(SIGMAS):
            estimate = model.denoise(x0 + sigma * noise, torch.full((len(x0),), sigma), condition)
            totals[level] += (estimate - x0).square().mean() * len(x0)
    model.train()
    return {"loss": totals.mean().item() / len(dataset)}


@torch.no_grad()
def classifier_by_hand(model, dataset, batch_size):
    model.eval()
    total = 0.0
    for batch in DataLoader(dataset, batch_size, collate_fn=collate_fn):
        total += model(batch)["loss"].item() * len(batch["category"])
    model.train()
    return {"loss": total / len(dataset)}


# Title, config, the hand-written pass, batch size, whether the weights are averaged, passes in a round.
CASES = [
    ("denoiser, batches of 128", "diffusion", denoiser_by_hand, 128, False, 1),
    ("denoiser, batches of 128, averaged weights", "diffusion", denoiser_by_hand, 128, True, 1),
    ("denoiser, batches of 1", "diffusion", denoiser_by_hand, 1, False, 1),
    ("classifier, batches of 128", "point_cls", classifier_by_hand, 128, False, 10),
    ("classifier, batches of 1", "point_cls", classifier_by_hand, 1, False, 3),
]


class Race(HookBase):
    """Compares the two inside a live run, where the hook does everything that it does in training."""

    def __init__(self, by_hand, passes, rounds):
        self.by_hand, self.passes, self.rounds = by_hand, passes, rounds

    def after_step(self):
        hook = self.trainer.hooks[0]
        # A hand-written loop keeps its average in a second model, so it has nothing to swap.
        model = copy.deepcopy(self.trainer.module)
        rivals = {
            "by hand": lambda: [self.by_hand(model, hook.loader.dataset, hook.batch_size) for _ in range(self.passes)],
            "ValLossComputation": lambda: [hook.rehearse() for _ in range(self.passes)],
        }
        self.seconds = compare(rivals, self.rounds)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    for title, name, by_hand, batch_size, is_ema, passes in CASES:
        hooks = [dict(type="ValLossComputation", every_n=2, batch_size=batch_size, max_eval_samples=None)]
        hooks += [dict(type="ModelEMA")] * is_ema + [
            dict(type=Race, by_hand=by_hand, passes=passes, rounds=args.rounds)
        ]
        with tempfile.TemporaryDirectory() as folder:
            options = dict(save_path=f"{folder}/run", device="cpu", max_iter=1, scheduler=None, hooks=hooks)
            logging.disable(logging.WARNING)
            try:
                trainer = build_trainer(load_config(f"configs/digits/{name}.py", options))
                trainer.train()
            finally:
                logging.disable(logging.NOTSET)
        report(f"Validation pass: {title}", trainer.hooks[-1].seconds, target="at most 1.1x")


if __name__ == "__main__":
    main()
