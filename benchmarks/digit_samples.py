"""How many samples of configs/digits/diffusion.py a classifier reads as the digit that was asked for.

The classifier is a support-vector machine fitted on the real training digits. Without --run, the example is trained
first.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from sklearn.svm import SVC

from pimm.checkpoint.weights import read_weights
from pimm.config import load_config
from pimm.engines.train import build_trainer
from pimm.models import build_model
from pimm.models.diffusion import heun_sample
from pimm.tasks.diffusion.data.digit_images import DigitsImages


def score(run, per_class):
    """The classifier's accuracy on the real held-out digits, and on samples of the run's averaged weights."""
    model = build_model(load_config(Path(run) / "config.py").model).eval()
    model.load_state_dict(read_weights(run, ema=True))
    train, val = DigitsImages("train"), DigitsImages("val")
    classifier = SVC().fit(train.images.flatten(1) / 127.5 - 1, train.labels)
    scores = {"real held-out digits": classifier.score(val.images.flatten(1) / 127.5 - 1, val.labels)}
    labels = torch.arange(10).repeat(per_class)
    noise = torch.randn(len(labels), 1, 8, 8, generator=torch.Generator().manual_seed(0))
    for guidance in (0, 1):
        samples = heun_sample(model, noise, dict(label=labels), guidance).clamp(-1, 1)
        scores[f"{len(labels)} samples at guidance {guidance}"] = classifier.score(samples.flatten(1), labels)
    return scores


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", help="the folder of a finished run")
    parser.add_argument("--per-class", type=int, default=30)
    parser.add_argument("--options", nargs="+", default=[], metavar="KEY=VALUE", help="for the training")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        run = args.run or f"{folder}/run"
        if args.run is None:
            build_trainer(load_config("configs/digits/diffusion.py", [f"save_path={run}", *args.options])).train()
        scores = score(run, args.per_class)
    print("\nDigits read as the class asked for  [target: at least 80% of the samples]")
    for name, accuracy in scores.items():
        print(f"  {name:<36}{accuracy:>7.1%}")


if __name__ == "__main__":
    main()
