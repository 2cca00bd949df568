"""The written `config.py` loads back to the same values, and repeats the run."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pimm.config import dump_config, load_config, make_config
from pimm.config.config import plain
from pimm.engines.train import build_trainer
from pimm.utils.errors import ConfigError
from tests.engines.test_resume import BUSY
from tests.support import Net, assert_same, train

TEXT = st.text(st.sampled_from("a'\"\\\n\r{}$é漢 \x00_.")) | st.just("{{fileDirname}}")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.binary(max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(TEXT | st.integers(), inner),
    max_leaves=12,
)


def reloaded(value):
    Path("written.py").write_text(dump_config(make_config({"value": value})), encoding="utf-8")
    return plain(load_config("written.py"))["value"]


@given(VALUES)
def test_plain_values(value):
    assert repr(reloaded(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        dict(type=Net, act=torch.nn.functional.gelu, dtype=torch.bfloat16),
        {"class": 1, "keys": ("items",), 2: {3}},
        [Path("a b"), np.arange(2.0), torch.ones(2), range(3), b"{{$HOME}}"],
        functools.partial(torch.nn.LayerNorm, eps=0.1),
    ],
)
def test_other_values(value):
    assert repr(reloaded(value)) == repr(value)


def test_the_written_config_repeats_the_run(tmp_path):
    first = train(tmp_path / "a", **BUSY, seed=None)
    second = build_trainer(load_config(tmp_path / "a/config.py"))
    second.train()
    assert_same(first, second)
    assert (
        Path(second.cfg.save_path, "config.py")
        .read_text()
        .endswith((tmp_path / "a/config.py").read_text().partition("\n\n")[2])
    )


def test_a_lambda_trains_with_a_warning_and_is_not_repeated_silently(tmp_path, caplog):
    assert train(tmp_path, model=dict(type=lambda: Net())).global_step == 6
    assert "model.type cannot be written" in caplog.text
    with pytest.raises(ConfigError, match="was defined inside the config"):
        build_trainer(load_config(tmp_path / "config.py"))
