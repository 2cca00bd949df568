"""The language starters on the pretend GPU: their defaults, their waits, and no kernels from the Hub."""

import os
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from pimm import HookBase
from pimm.cli import main
from pimm.config import load_config
from pimm.engines.train import build_trainer
from tests.pretend_gpu import on_pretend_gpu
from tests.tasks.language.pretrained import save_tiny

RUNS = {
    "chat": ("chat", "llama", {}),
    "chat in 4 bits": ("chat", "llama", dict(quantize="4bit")),
    "chat in 8 bits": ("chat", "llama", dict(quantize="8bit")),
    "preference": ("preference", "llama", {}),
    "preference, all weights": ("preference", "llama", dict(lora=None)),
    "vision-language": ("vision-language", "idefics3", dict(image_size=16)),
}


class Observe(HookBase):
    """Keeps the places at which the host waited from the end of the second step to the end of the third."""

    def after_step(self):
        from tests.pretend_gpu import cuda

        if self.trainer.global_step == 2:
            self.earlier = cuda.waits.copy()
        if self.trainer.global_step == 3:
            self.waits = {place: count for (_, _, place), count in (cuda.waits - self.earlier).items()}


def train_starters():
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.modules.pop("bitsandbytes", None)
    with patch("torch.cuda.is_available", bool):  # Then it uses its kernels in plain torch, which run on any device.
        import_module("bitsandbytes")
    results = {}
    for number, (name, (task, family, options)) in enumerate(RUNS.items()):
        assert main(["init", f"job{number}", "--task", task]) == 0
        records = Path(f"job{number}/train.jsonl")
        records.write_text("\n".join(records.read_text().splitlines()[:14]))
        options = options | dict(pretrained=family, save_path=f"run{number}")
        defaults = load_config(f"job{number}/config.py", options)
        cfg = load_config(f"job{number}/config.py", options | dict(min_capacity=64, max_iter=3, num_worker=0))
        cfg.hooks = [
            dict(type=Observe),
            *(hook for hook in cfg.hooks if "Evaluator" in hook.type or "Generated" in hook.type),
        ]
        cfg.hooks[1]["max_new_tokens"] = 2
        trainer = build_trainer(cfg)
        trainer.train()
        results[name] = dict(
            waits=next(hook.waits for hook in trainer.hooks if isinstance(hook, Observe)),
            device=next(trainer.module.parameters()).device.type,
            dtype=trainer.module.compute_dtype,
            workers=defaults.num_worker,
            capacity=defaults.data.packing.min_capacity,
            hub_kernels=trainer.module.transformer.use_kernels,
        )
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with pytest.MonkeyPatch.context() as changes:
        changes.chdir(folder := tmp_path_factory.mktemp("starters"))
        changes.setenv("PIMM_CACHE", str(folder / "cache"))
        for family in ("llama", "idefics3"):
            save_tiny(family, family)
        return on_pretend_gpu(train_starters)


@pytest.mark.parametrize("name", RUNS)
def test_a_starter_chooses_its_settings_for_a_gpu_and_needs_no_network(name, results):
    result = results[name]
    assert (result["device"], result["dtype"], result["hub_kernels"]) == ("cuda", torch.bfloat16, False)
    assert result["workers"] > 0 and result["capacity"] >= 2048


@pytest.mark.parametrize("name", RUNS)
def test_a_packed_micro_batch_waits_once(name, results):
    # The trainer reads its flag about twice a second, and the vision tower of transformers has waits of its own.
    vision = ("idefics3/", "transformers/masking_utils", "utils/import_utils") if name == "vision-language" else ()
    others = ("step/finite.py", *vision)
    waits = {place: count for place, count in results[name]["waits"].items() if not place.startswith(others)}
    assert sum(waits.values()) == 1, waits
