"""`weight=`: whose files it reads, and what it refuses."""

import argparse
import logging
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from pimm.checkpoint.weights import load_weights, rewrite_keys
from pimm.engines.train import build_trainer
from pimm.utils.errors import CheckpointError, ConfigError
from tests.support import Net, assert_same, config


def started(weight, **changes):
    return build_trainer(config("run", weight=str(weight), **changes))


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("plain é.pt", torch.save),
        ("old.pth", lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False)),
        ("weights.SAFETENSORS", save_file),
        ("compiled.pth", lambda state, path: torch.save({"model": prefixed(state, "_orig_mod.")}, path)),
        ("theirs.pth", lambda s, path: torch.save({"state_dict": prefixed(s, "module."), "best": np.float64(1)}, path)),
    ],
)
@pytest.mark.parametrize("hooks", [[], [dict(type="CheckpointLoader")]], ids=["bare", "loader"])
def test_kinds_of_file(tmp_path, caplog, name, write, hooks):
    state = Net().state_dict()
    write(state, tmp_path / name)
    with caplog.at_level(logging.INFO, "pimm"):
        assert_same(started(tmp_path / name, hooks=hooks), state)
    assert "4 loaded, 0 missing, 0 unexpected" in caplog.text


def test_keys_are_rewritten_and_the_rest_is_reported(caplog):
    state = Net().state_dict()
    theirs = prefixed(state, "module.student.") | {"module.teacher.bias": torch.ones(1)}
    del theirs["module.student.blocks.1.1.bias"]
    torch.save({"state_dict": theirs}, "theirs.pth")
    with pytest.raises(ConfigError, match="keywords='module.student.', replacement='module.'"):
        started("theirs.pth")
    loader = dict(type="CheckpointLoader", keywords="module.student.", replacement="module.")
    assert torch.equal(started("theirs.pth", hooks=[loader]).module.blocks[0][0].weight, state["blocks.0.0.weight"])
    assert "3 loaded, 1 missing (blocks.1.1.bias), 1 unexpected (teacher.bias)" in caplog.text
    with pytest.raises(ConfigError, match="must match the model exactly"):
        started("theirs.pth", hooks=[loader | dict(strict=True)])
    assert list(rewrite_keys({"a.module.b": 0}, "module.", "module.backbone.")) == ["backbone.a.module.b"]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_pickled_objects_need_consent():
    state = Net().state_dict()
    torch.save({"state_dict": state, "args": argparse.Namespace(), "trap": Trap()}, "theirs.pth")
    with pytest.raises(ConfigError, match="allow_pickle=True"):
        started("theirs.pth")
    assert not os.path.exists("sprung")
    assert_same(started("theirs.pth", allow_pickle=True), state)


def test_unusable_files_are_named(tmp_path):
    torch.save(Net().state_dict() | {"blocks.1.1.bias": torch.ones(9)}, "shape.pth")
    torch.save([1], "list.pth")
    (tmp_path / "text.pth").write_text("<html>")
    for name, words in [("shape", r"\(9,\) there and \(3,\) here"), ("list", "no weights"), ("shap", "'shape.pth'")]:
        with pytest.raises(ConfigError, match=words):
            started(f"{name}.pth")
    with pytest.raises(CheckpointError, match="text.pth is damaged"):
        started("text.pth")
    assert not (tmp_path / "run").exists()


def test_a_tied_weight_may_be_stored_once():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    assert load_weights(model, {"0.weight": torch.ones(2, 2)}, strict=True).missing == []
