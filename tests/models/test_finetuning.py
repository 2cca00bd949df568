"""LoRA and quantized bases, on a plain network."""

import copy

import pytest
import torch
from torch import nn

from pimm.models.finetuning import FineTunedModel, add_lora
from pimm.models.lora import portable_adapter, with_adapter
from pimm.models.quantization import check_quantize, quantize_linear_layers
from pimm.utils.errors import ConfigError

X = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64, bias=False))


class Tuned(FineTunedModel):
    def __init__(self, quantize=None, seed=0, **lora):
        super().__init__()
        base = network(seed)
        if quantize:
            quantize_linear_layers(base, quantize)
        loaded = list(base.parameters())
        self.network = add_lora(base, dict(r=2, target_modules=["0", "2"]) | lora)
        self.omit_frozen("base", loaded)

    def forward(self, x):
        return self.network(x)


def trained(model):
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.02)
    for _ in range(3):
        optimizer.zero_grad()
        model(X).square().mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize(("quantize", "error"), [("4bit", 0.2), ("8bit", 0.01)])
@pytest.mark.parametrize("use_dora", [False, True])
def test_a_quantized_base_trains_and_its_state_is_the_adapter_alone(quantize, error, use_dora):
    model = Tuned(quantize, use_dora=use_dora)
    assert 0 < (model(X) - network()(X)).norm() < error * network()(X).norm()
    torch.testing.assert_close(model.eval()(X[:1]), model.train()(X)[:1], atol=1e-5, rtol=1e-4)
    state = trained(model).state_dict()
    assert all("lora_" in key for key in state.keys() - {"pretrained_source"})
    fresh = Tuned(quantize, use_dora=use_dora)
    fresh.load_state_dict(state)
    assert torch.equal(fresh(X), model(X)) and torch.equal(copy.deepcopy(model)(X), model(X))
    merged = with_adapter(network(), portable_adapter(model.network)).merge_and_unload()
    assert (merged(X) - model(X)).norm() < error * network()(X).norm()
    for other in (Tuned(use_dora=use_dora), Tuned(quantize, seed=1, use_dora=use_dora)):
        with pytest.raises(ConfigError, match="quantize and freeze that the run began with"):
            other.load_state_dict(state)


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_gradients_pass_through_quantized_layers(quantize):
    exact = network()
    rounded = network()
    quantize_linear_layers(rounded, quantize)
    x = X.clone().requires_grad_()
    (expected,), (gradient,) = (torch.autograd.grad(model(x).sum(), x) for model in (exact, rounded))
    assert (gradient - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("lora", [{}, dict(use_rslora=True, rank_pattern={"0": 3}), dict(use_dora=True)])
@pytest.mark.parametrize("init", ["pissa", "pissa_niter_2", "olora"])
def test_an_adapter_that_changed_its_base_is_exported_for_the_original(init, lora):
    model = trained(Tuned(init_lora_weights=init, **lora))
    torch.testing.assert_close(with_adapter(network(), portable_adapter(model.network))(X), model(X))


def test_weights_that_pissa_changed_are_saved_and_earlier_checkpoints_without_them_load():
    model = trained(Tuned(init_lora_weights="pissa"))
    assert sum(key.endswith("base_layer.weight") for key in model.state_dict()) == 2
    model._source["crc32"] = model._checksum_with_changed
    earlier = {key: value for key, value in model.state_dict().items() if "lora_" in key or "source" in key}
    fresh = Tuned(init_lora_weights="pissa")
    fresh.load_state_dict(earlier)
    assert torch.equal(fresh(X), model(X))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Tuned(target_modules=["0", "22"]), "target_modules has '22'.*Did you mean '2'"),
        (lambda: Tuned(modules_to_save=["head"]), "modules_to_save has 'head'"),
        (lambda: Tuned(init_lora_weights="eva"), "needs a step of its own"),
        (lambda: Tuned("4bit", init_lora_weights="pissa"), "cannot change quantized weights"),
        (lambda: check_quantize("nf4", True), "must be '4bit', '8bit' or None"),
        (lambda: check_quantize("4bit", False), "needs lora"),
    ],
)
def test_settings_that_cannot_work_are_refused(build, message):
    with pytest.raises(ConfigError, match=message):
        build()
