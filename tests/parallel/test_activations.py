"""`checkpoint_activations` keeps fewer tensors, and changes no bit."""

import pytest
import torch
from torch import nn

from pimm.models.builder import MODELS
from pimm.parallel.activations import checkpoint_activations
from pimm.utils.errors import ConfigError
from tests.support import Net, assert_same, run_ranks, train, weights


class Mutating(nn.Module):
    """Changes its argument, as Pointcept's blocks do, and buffers that it also reads."""

    def __init__(self, spectral):
        super().__init__()
        self.linear, self.norm, self.gain = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Parameter(torch.rand(4))
        if spectral:
            nn.utils.parametrizations.spectral_norm(self.linear)

    def forward(self, point):
        point["feat"] = point["feat"] + nn.functional.dropout(self.norm(self.linear(point["feat"])), 0.3) * self.gain
        return point


class Chain(nn.Module):
    def __init__(self, spectral=True):
        super().__init__()
        self.blocks = nn.Sequential(Mutating(spectral), Mutating(spectral))

    def forward(self, batch):
        point = self.blocks({"feat": batch["x"]})
        return {"loss": (point["feat"][:, :3] - batch["y"]).square().mean()}


def with_and_without(path, changes):
    runs = (train(path / str(blocks), **changes, checkpoint_activations=blocks) for blocks in (False, True))
    assert_same(*map(weights, runs))


@pytest.mark.parametrize("model", [dict(type=Net, dropout=0.3, norm=True), dict(type=Chain)], ids=["net", "chain"])
def test_the_weights_and_buffers_are_the_same(tmp_path, model):
    with_and_without(tmp_path, dict(model=model))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_on_two_ranks_under_autocast(tmp_path, strategy):
    changes = dict(model=dict(type=Chain, spectral=False), parallel=dict(strategy=strategy))
    if strategy == "fsdp2":
        changes["parallel"]["wrap"] = ["Mutating"]
    run_ranks(2, with_and_without, tmp_path, changes | dict(enable_amp=True, amp_dtype="bfloat16"))


def test_a_compiled_model_stays_one_graph(tmp_path):
    changes = dict(model=dict(type=Net, counted=False), compile=dict(backend="aot_eager", fullgraph=True))
    assert_same(train("on", **changes, checkpoint_activations=True), train("off", model=changes["model"]), 1e-6)


def test_point_transformer_keeps_far_less_and_has_the_same_gradient():
    sizes = dict(enc_depths=(2, 2), enc_channels=(8, 16), enc_num_head=(1, 2), enc_patch_size=(16, 16), stride=(2,))
    sizes |= dict(dec_depths=(1,), dec_channels=(8,), dec_num_head=(1,), dec_patch_size=(16,))
    cells = torch.randperm(512)[:200, None] // torch.tensor([1, 8, 64]) % 8
    cloud = dict(feat=torch.randn(200, 6), coord=cells / 8, grid_coord=cells, offset=torch.tensor([200]))
    kept, gradients = [], []
    for is_on in (False, True):
        torch.manual_seed(0)
        model, saved = MODELS.build(dict(type="PT-v3m1", **sizes)), []
        if is_on:
            checkpoint_activations(model, ["Block"])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, saved=saved: saved.append(tensor) or tensor, lambda tensor: tensor
        ):
            loss = model(dict(cloud)).feat.square().mean()
        loss.backward()
        kept.append(sum(tensor.nbytes for tensor in saved))
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert kept[1] < kept[0] / 3


def test_torch_is_shown_the_tensors_that_come_by_keyword(monkeypatch):
    """By them it knows which GPU's generator to put back."""
    shown = []
    monkeypatch.setattr(
        "pimm.parallel.activations.checkpoint", lambda run, *inputs, **_: shown.extend(inputs) or run(*inputs)
    )
    model, features = Net(), torch.randn(2, 4)
    checkpoint_activations(model, None)
    assert model.blocks[0](input=features).shape == (2, 6) and shown == [features]


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="checkpoint_activations: .* 'Sequental'.*Did you mean 'Sequential'"):
        train("run", checkpoint_activations=["Sequental"])
    with pytest.raises(ConfigError, match="finds no repeated block in Linear"):
        checkpoint_activations(nn.Linear(2, 2), None)
