import pytest

from pimm import HookBase
from pimm.utils.errors import ConfigError
from tests.support import Net, assert_resumes_everywhere, hooks, train

OWN = hooks(dict(type="ModelHook"))


class Recording:
    def before_train(self):
        self.calls = ["before_train"]

    def after_step(self):
        self.calls.append(self.trainer.global_step)

    def after_train(self):
        self.calls.append("after_train")


@pytest.mark.parametrize("base", [HookBase, type("HookBase", (), {})], ids=["ours", "another library's"])
def test_a_model_that_is_a_hook_takes_part(tmp_path, base):
    model = type("Model", (Recording, Net, base), {})
    trainer = train(tmp_path / "run", model=dict(type=model), hooks=OWN, epoch=1)
    assert trainer.module.calls == ["before_train", 1, 2, 3, "after_train"]


def test_another_model_is_left_alone(tmp_path):
    trainer = train(tmp_path / "run", model=dict(type=type("Model", (Recording, Net), {})), hooks=OWN)
    assert not hasattr(trainer.module, "calls")


class Annealed(Net, HookBase):
    def before_step(self):
        self.blocks[1][0].p = 0.1 * self.trainer.global_step


def test_it_resumes_exactly(tmp_path):
    assert_resumes_everywhere(tmp_path, steps=(2, 3), model=dict(type=Annealed), hooks=OWN)


def test_bases_in_an_order_that_would_lose_the_weights_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="nn.Module before HookBase"):
        train(tmp_path / "run", model=dict(type=type("Model", (HookBase, Net), {})), hooks=OWN)
