import math

import pytest
import torch

from pimm.engines.train import build_trainer
from tests.support import Points, config, hooks, rows, run_ranks, train


def norms(folder, norm_type, **changes):
    listed = hooks(dict(type="GradientNormLogger", norm_type=norm_type, log_per_layer=True))
    train(folder, **dict(hooks=listed, batch_size=12, max_iter=1, clip_grad=1e-3) | changes)
    return {tag: value for tag, value in rows(folder)[0].items() if tag.startswith("grad_norm")}


def by_hand(norm_type):
    model = build_trainer(config(None)).module
    model(torch.utils.data.default_collate([Points()[index] for index in range(12)]))["loss"].backward()
    gradients = {f"layers/{name}": parameter.grad.flatten() for name, parameter in model.named_parameters()}
    gradients["total"] = torch.cat(list(gradients.values()))
    return pytest.approx({f"grad_norm/{name}": g.norm(norm_type).item() for name, g in gradients.items()}, rel=1e-5)


@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
def test_it_logs_the_whole_steps_norm_before_clipping(tmp_path, norm_type):
    assert norms(tmp_path / "run", norm_type, batch_size=4, gradient_accumulation_steps=3) == by_hand(norm_type)


def on_ranks(folder):
    cases = [("ddp", 2), ("fsdp2", 2), ("fsdp2", math.inf)]
    return [(kind, norms(folder / f"{way}{kind}", kind, parallel=dict(strategy=way))) for way, kind in cases]


def test_two_ranks_log_the_same(tmp_path):
    for norm_type, logged in run_ranks(2, on_ranks, tmp_path)[0]:
        assert logged == by_hand(norm_type)


def test_the_frequency_and_the_prefix(tmp_path):
    train(tmp_path / "run", hooks=hooks(dict(type="GradientNormLogger", log_frequency=3, prefix="g")))
    assert [row["step"] for row in rows(tmp_path / "run") if "g/total" in row] == [3, 6]
