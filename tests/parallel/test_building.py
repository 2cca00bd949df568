"""`parallel.init="meta"` gives any model the weights that it gets on one rank, and no rank holds them all."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from pimm.checkpoint.weights import read_weights
from pimm.cli import main
from pimm.engines.train import build_trainer
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from tests.support import assert_same, config, run_ranks, train, weights
from tests.tasks.language.language import LENGTHS, Tokens

META = dict(parallel=dict(strategy="fsdp2", init="meta"))


def share_held(model):
    return sum(parameter.untyped_storage().nbytes() for parameter in model.parameters()) / sum(
        parameter.nbytes for parameter in model.parameters()
    )


class Quirky(nn.Module):
    """Initialises itself in the ways that a model on the meta device could not."""

    def __init__(self):
        super().__init__()
        block = nn.Sequential(nn.Linear(131, 131), nn.Tanh())
        block.register_buffer("mask", torch.ones(131, 131).tril())
        self.blocks = nn.ModuleList(copy.deepcopy(block) for _ in range(8))
        self.table = nn.Parameter(0.1 * torch.randn(131, 131))
        self.register_buffer("basis", torch.linalg.qr(torch.randn(131, 131))[0], persistent=False)
        self.rates = torch.linspace(0, 1, 8).tolist()
        for block, rate in zip(self.blocks, self.rates, strict=True):
            nn.init.trunc_normal_(block[0].weight, std=0.1 + rate)
            block[0].weight.data /= block[0].weight.norm().item()
        self.blocks[1][0].weight = self.blocks[0][0].weight
        self.register_buffer("row", torch.tensor(self.table.tolist()[3]))
        self.share_held = share_held(self)

    def forward(self, batch):
        x = batch["x"] @ self.basis[:4] @ self.table
        for block in self.blocks:
            x = x + block(x)
        return {"loss": (x[:, :3] - batch["y"]).square().mean()}


def built_and_trained(path):
    fresh = build_trainer(config(None, model=dict(type=Quirky), **META))
    finished = train(path / "run", model=dict(type=Quirky), **META)
    loaded = build_trainer(config(None, model=dict(type=Quirky), weight=str(path / "run"), **META))
    return fresh.module.share_held, *map(weights, (fresh, finished, loaded))


def test_any_constructor_gives_the_weights_of_one_rank(tmp_path):
    held, fresh, finished, loaded = run_ranks(2, built_and_trained, tmp_path)[1]
    assert held < 0.15
    assert_same(fresh, weights(build_trainer(config(None, model=dict(type=Quirky)))))
    assert_same(finished, train(tmp_path / "one", model=dict(type=Quirky)), 1e-5)
    assert_same(loaded, finished)
    assert main(["export", str(tmp_path / "run"), "weights.safetensors"]) == 0
    assert_same(load_file("weights.safetensors"), finished)


def by_rank():
    model = Quirky()
    model.blocks[2 + comm.get_rank()][0].weight.sum()
    return model


def refused():
    with pytest.raises(ConfigError, match="needs all ranks to do the same"):
        train(None, model=dict(type=by_rank), **META)


def test_a_constructor_that_depends_on_the_rank_is_refused():
    run_ranks(2, refused)


def tuned(path, changes):
    train(path, **changes)


def test_a_pretrained_model_goes_from_folder_to_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=300, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2)
    source = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **sizes))
    source.bfloat16().save_pretrained("llama")
    model = dict(type="HuggingFaceCausalLM", pretrained="llama", lora=dict(r=2))
    run = dict(model=model, max_iter=2, data=dict(train=dict(type=Tokens, lengths=LENGTHS), packing=dict(capacity=32)))
    run_ranks(2, tuned, tmp_path / "many", run | META)
    train(tmp_path / "one", **run)
    assert_same(read_weights(tmp_path / "many"), read_weights(tmp_path / "one"), 1e-5)
    for name in ("many", "one"):
        assert main(["export", name, f"{name}-export"]) == 0
    assert_same(*(load_file(f"{name}-export/model.safetensors") for name in ("many", "one")), 1e-5)
