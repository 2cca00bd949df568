"""An update of ModelEMA against one of torch's AveragedModel, both keeping a float32 average of weights and buffers."""

import argparse
from types import SimpleNamespace

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

from benchmarks.harness import compare, report
from pimm.config import make_config
from pimm.engines.hooks.ema import ModelEMA
from pimm.parallel import Parallel
from pimm.tasks.diffusion.models.unet import SmallDiffusionUNet

DECAY = 0.999


def transformer(width):
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 8, 4 * width) for _ in range(12)))


def torch_updates(model, count):
    # Its fused form needs one dtype on both sides.
    is_float32 = next(model.parameters()).dtype == torch.float32
    rule = dict(multi_avg_fn=get_ema_multi_avg_fn(DECAY)) if is_float32 else dict(avg_fn=get_ema_avg_fn(DECAY))
    average = AveragedModel(model, use_buffers=True, **rule).float()
    return lambda: [average.update_parameters(model) for _ in range(count)]


def pimm_updates(model, count):
    hook = ModelEMA(decay=DECAY)
    parallel = Parallel(make_config(dict(device="cpu")))
    hook.trainer = trainer = SimpleNamespace(module=model, global_step=0, step_skipped=False, parallel=parallel)
    hook.before_epoch()

    def run():
        for _ in range(count):
            trainer.global_step += 1
            hook.after_step()

    return run


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512, help="of the transformer")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    cases = {
        "the digits' U-Net": (SmallDiffusionUNet(1, (32, 48), num_classes=10), 300),
        "a transformer": (transformer(args.width), 10),
        "a transformer in bfloat16": (transformer(args.width).bfloat16(), 10),
    }
    for name, (model, count) in cases.items():
        rivals = {"AveragedModel": torch_updates(model, count), "ModelEMA": pimm_updates(model, count)}
        size = sum(parameter.numel() for parameter in model.parameters())
        report(f"EMA update: {name}, {size / 1e6:.1f}M parameters", compare(rivals, args.rounds), "at most 1x")


if __name__ == "__main__":
    main()
