import errno
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pimm.cli import main
from tests.support import Net, assert_same, hooks, run_ranks, train, weights

AVERAGED = hooks(dict(type="ModelEMA"))


class Tied(Net):
    def __init__(self):
        super().__init__(norm=True)
        self.blocks[0].extend([torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)])
        self.blocks[0][-1].weight = self.blocks[0][-2].weight


def both_weights(folder, **changes):
    trainer = train(folder, model=dict(type=Tied), hooks=AVERAGED, **changes)
    with trainer.ema.ema_scope():
        averaged = {key: value.clone() for key, value in weights(trainer).items()}
    return weights(trainer), averaged


def _sharded():
    return both_weights("run", parallel=dict(strategy="fsdp2"))


@pytest.mark.parametrize("kind", ["file", "sharded"])
def test_writes_the_live_or_the_averaged_weights_under_every_name(kind):
    live, averaged = both_weights("run") if kind == "file" else run_ranks(2, _sharded)[0]
    assert Path("run/model/model_last").is_dir() == (kind == "sharded")
    assert main(["export", "run", "out dir/live.safetensors"]) == 0
    assert main(["export", "run/model/model_last.pth", "ema.safetensors", "--ema"]) == 0
    assert_same(load_file("out dir/live.safetensors"), dict(live))
    assert_same(load_file("ema.safetensors"), averaged)
    assert not torch.equal(live["blocks.1.1.weight"], averaged["blocks.1.1.weight"])
    Tied().load_state_dict(load_file("ema.safetensors"), strict=True)
    assert Path("ema.safetensors").stat().st_mode == Path("run/run.json").stat().st_mode


def test_views_are_written_whole_and_what_is_no_tensor_is_named(capsys):
    base = torch.arange(12.0).view(3, 4)
    state = {"base": base, "turned": base.T, "row": base[1], "sparse": base.to_sparse(), "half": base.bfloat16()}
    torch.save({"state_dict": {f"module.{key}": value for key, value in (state | {"extra": [1]}).items()}}, "old.pth")
    assert main(["export", "old.pth", "out.safetensors"]) == 0
    assert_same(load_file("out.safetensors"), state | {"sparse": base})
    assert "tensors only: extra" in capsys.readouterr().err


def test_a_type_that_safetensors_lacks_is_named(capsys):
    torch.save({"filter": torch.ones(2, dtype=torch.complex128)}, "old.pth")
    assert main(["export", "old.pth", "out.safetensors"]) == 2 and "complex128, which filter" in capsys.readouterr().err


def test_a_failed_write_leaves_the_old_file(monkeypatch, capsys):
    def fill_the_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    torch.save(Net().state_dict(), "weights.pth")
    Path("out.safetensors").write_bytes(b"old")
    monkeypatch.setattr("pimm.evaluation.export.save_file", fill_the_disk)
    assert main(["export", "weights.pth", "out.safetensors", "--overwrite"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert Path("out.safetensors").read_bytes() == b"old" and sorted(os.listdir()) == ["out.safetensors", "weights.pth"]


def test_a_pickled_model_is_opened_only_on_request(capsys):
    torch.save(model := Net(), "whole.pth")
    assert main(["export", "whole.pth", "out.safetensors"]) == 2 and "--allow-pickle" in capsys.readouterr().err
    assert main(["export", "whole.pth", "out.safetensors", "--allow-pickle"]) == 0
    assert_same(load_file("out.safetensors"), dict(model.state_dict()))


@pytest.mark.parametrize(
    "words, message",
    [
        (["run", "out.pth"], "ends in .safetensors"),
        (["rum", "out.safetensors"], "Did you mean 'run'"),
        (["run", "out.safetensors", "--ema"], "no averaged weights"),
        (["cut.pth", "out.safetensors"], "is damaged"),
    ],
)
def test_mistakes_are_named(words, message, capsys):
    train("run", epoch=1)
    Path("cut.pth").write_bytes(Path("run/model/model_last.pth").read_bytes()[:-100])
    assert main(["export", *words]) == 2 and message in capsys.readouterr().err
    assert not list(Path().glob("*out*"))
