import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode

from pimm import HookBase
from pimm.checkpoint.weights import read_weights
from pimm.engines.hooks.ema import ModelEMA
from pimm.engines.train import build_trainer
from pimm.utils.errors import ConfigError
from tests.support import Net, Points, assert_same, config, hooks, run_ranks, train, train_until, weights
from tests.tasks.diffusion.denoising import Call


def copied(trainer):
    return {key: value.clone() for key, value in weights(trainer).items()}


def averaged(trainer):
    with trainer.ema.ema_scope():
        return copied(trainer)


def by_hand(start, history, beta):
    """The average of the floating entries in float64. The others are the last ones."""
    mean = {key: value.double() for key, value in start.items()}
    for update, state in enumerate(history, 1):
        mean = {key: beta(update) * mean[key] + (1 - beta(update)) * state[key].double() for key in mean}
    return {key: mean[key].to(last.dtype) if last.is_floating_point() else last for key, last in history[-1].items()}


class History(Call):
    def __init__(self):
        super().__init__(copied)

    def before_train(self):
        self.start = copied(self.trainer)


def average_and_expected(folder, ema, **changes):
    trainer = train(folder, hooks=hooks(dict(type="ModelEMA", **ema), dict(type=History)), **changes)
    history = trainer.hooks[-1]
    beta = (lambda _: ema["decay"]) if "decay" in ema else (lambda update: (1 - 1 / update) ** 7.937204)
    return averaged(trainer), by_hand(history.start, history.results, beta)


@pytest.mark.parametrize(
    ("width", "gamma", "betas"),
    [
        (0.1, 6.937204, [0.004080, 0.433325, 0.923327, 0.992090]),
        (0.05, 16.972199, [4e-6, 0.150535, 0.834747, 0.982180]),
    ],
)
def test_the_power_average_matches_the_table(width, gamma, betas):
    ema = ModelEMA(relative_width=width)
    assert ema.gamma == pytest.approx(gamma, abs=5e-7)
    assert [ema.beta(update) for update in (1, 2, 10, 100, 1000)] == pytest.approx([0, *betas], abs=5e-7)


@pytest.mark.parametrize("ema", [{}, dict(decay=0.7)])
def test_weights_and_buffers_follow_the_formula(tmp_path, ema):
    actual, expected = average_and_expected(tmp_path / "run", ema, model=dict(type=Net, norm=True))
    assert_same(actual, expected, 1e-6)
    assert actual["blocks.0.1.num_batches_tracked"] == 6


def test_the_constant_average_is_torchs(tmp_path):
    class Theirs(HookBase):
        def before_train(self):
            self.average = AveragedModel(self.trainer.module, multi_avg_fn=get_ema_multi_avg_fn(0.9))
            self.after_step()

        def after_step(self):
            self.average.update_parameters(self.trainer.module)

    trainer = train(tmp_path / "run", hooks=hooks(dict(type="ModelEMA", decay=0.9), dict(type=Theirs)))
    assert_same(averaged(trainer), dict(trainer.hooks[-1].average.module.state_dict()))


class Mixed(nn.Module):
    """Tied, frozen and bfloat16 weights, a constant mask and a buffer that is replaced at each step."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.frozen = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
        self.second.weight = self.first.weight
        self.narrow = nn.Linear(4, 3).bfloat16()
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, batch):
        self.seen = self.seen + 1
        hidden = self.frozen(self.second(self.first(batch["x"]))).bfloat16()
        return {"loss": (self.narrow(hidden).float() - batch["y"]).square().mean()}


def test_tied_frozen_and_half_precision_weights(tmp_path):
    actual, expected = average_and_expected(tmp_path / "run", dict(decay=0.6), model=dict(type=Mixed))
    torch.testing.assert_close(actual, expected)
    saved = torch.load(tmp_path / "run/model/model_last.pth", weights_only=True)["hooks"]["ModelEMA"]["ema_state_dict"]
    assert {value.dtype for value in saved.values()} == {torch.float32}
    assert not [key for key in saved if key.startswith(("frozen", "mask"))]
    assert torch.equal(saved["first.weight"], saved["second.weight"])


class Thaw(HookBase):
    def before_step(self):
        self.trainer.module.frozen.requires_grad_(self.trainer.global_step >= 2)


def test_the_average_of_a_weight_that_thaws_starts_from_its_frozen_value(tmp_path):
    listed = [dict(type="ModelEMA", decay=0.6), dict(type=Thaw), Call(lambda t: t.module.frozen.bias.detach().clone())]
    trainer = train(tmp_path / "run", model=dict(type=Mixed), hooks=listed, max_iter=3)
    _, frozen, moved = trainer.hooks[-1].results
    torch.testing.assert_close(averaged(trainer)["frozen.bias"], 0.6 * frozen + 0.4 * moved)


@pytest.mark.parametrize("step", [1, 4])
def test_a_weight_that_thaws_is_averaged_and_resumed(tmp_path, step):
    changes = dict(model=dict(type=Mixed), hooks=hooks(dict(type="ModelEMA", decay=0.6), dict(type=Thaw)))
    straight = train(tmp_path / "straight", **changes)
    train_until(step, tmp_path / "run", **changes)
    assert_same(averaged(train(tmp_path / "run", resume=True, **changes)), averaged(straight))
    assert not torch.equal(averaged(straight)["frozen.weight"], weights(straight)["frozen.weight"])


def test_a_skipped_step_leaves_the_average_alone(tmp_path):
    listed = hooks(dict(type="ModelEMA"), Call(lambda trainer: (trainer.step_skipped, averaged(trainer))))
    data = dict(train=dict(type=Points, poisoned=(5,)))
    trainer = train(tmp_path / "run", hooks=listed, data=data, on_nonfinite="skip", epoch=3)
    steps = trainer.hooks[-1].results
    assert trainer.ema.updates == 6 and sum(skipped for skipped, _ in steps) == 3
    for (_, before), (skipped, after) in zip(steps, steps[1:], strict=False):
        assert all(torch.equal(before[key], after[key]) for key in before) == skipped


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


class Watched(ModelEMA):
    def after_step(self):
        with Operations() as self.operations:
            super().after_step()


def test_an_update_is_one_fused_call_and_reads_nothing_back(tmp_path):
    plain = train(tmp_path / "plain", model=dict(type=Net, norm=True), hooks=hooks(dict(type=Watched)))
    mixed = train(tmp_path / "mixed", model=dict(type=Mixed), hooks=hooks(dict(type=Watched)))
    assert plain.ema.operations.names == ["_foreach_lerp_"]
    assert set(mixed.ema.operations.names) <= {"empty_like", "_foreach_copy_", "_foreach_lerp_"}


def test_the_scope_restores_the_live_weights_after_an_exception(tmp_path):
    trainer = train(tmp_path / "run", model=dict(type=Mixed), hooks=hooks(dict(type="ModelEMA", decay=0.9)))
    live = copied(trainer)
    with pytest.raises(ZeroDivisionError), trainer.ema.ema_scope():
        assert not torch.equal(weights(trainer)["first.weight"], live["first.weight"])
        raise ZeroDivisionError
    assert_same(trainer, live)


def test_the_place_in_the_list_does_not_matter(tmp_path):
    trainer = train(tmp_path / "run", hooks=hooks(Call(averaged), dict(type="ModelEMA"), Call(averaged)))
    torch.testing.assert_close(trainer.hooks[-3].results, trainer.hooks[-1].results, rtol=0, atol=0)


def test_it_works_under_compile(tmp_path):
    actual, expected = average_and_expected(tmp_path / "run", {}, compile=dict(backend="eager"))
    assert_same(actual, expected, 1e-6)
    assert_same(read_weights(tmp_path / "run", ema=True), actual)


def sharded(folder):
    changes = dict(parallel=dict(strategy="fsdp2"), model=dict(type=Net, norm=True))
    assert_same(*average_and_expected(folder / "compiled", {}, compile=dict(backend="eager"), **changes), 1e-6)
    actual, expected = average_and_expected(folder / "straight", dict(decay=0.7), **changes)
    assert_same(actual, expected, 1e-6)
    changes["hooks"] = hooks(dict(type="ModelEMA", decay=0.7))
    train_until(4, folder / "stopped", **changes)
    return actual, averaged(train(folder / "stopped", resume=True, **changes))


def test_under_fsdp2_it_averages_resumes_and_loads_in_one_process(tmp_path):
    average, resumed = run_ranks(2, sharded, tmp_path)[0]  # The buffers that count are rank 0's.
    assert_same(resumed, average)
    start = dict(weight=str(tmp_path / "straight"), weight_ema=True, model=dict(type=Net, norm=True))
    assert_same(build_trainer(config(tmp_path / "tuned", **start)), average)


def test_weight_ema_starts_a_run_from_the_average(tmp_path):
    first = train(tmp_path / "first", model=dict(type=Mixed), hooks=hooks(dict(type="ModelEMA", decay=0.9)))
    start = dict(model=dict(type=Mixed), weight=str(tmp_path / "first/model/model_last.pth"))
    assert_same(build_trainer(config(tmp_path / "a", weight_ema=True, **start)), averaged(first))
    assert_same(build_trainer(config(tmp_path / "b", **start)), first)
    train(tmp_path / "plain")
    with pytest.raises(ConfigError, match="no averaged weights"):
        build_trainer(config(tmp_path / "c", weight=str(tmp_path / "plain"), weight_ema=True))
    with pytest.raises(ConfigError, match="weight_ema=True needs weight"):
        build_trainer(config(tmp_path / "d", weight_ema=True))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([dict(decay=1.0)], "decay=1.0"),
        ([dict(relative_width=0.5)], "relative_width=0.5"),
        ([dict(decay=0.9, relative_width=0.1)], "not both"),
        ([{}, dict(decay=0.9)], "another average"),
    ],
)
def test_mistakes_show_at_start_up(tmp_path, entries, message):
    with pytest.raises(ConfigError, match=message):
        build_trainer(config(tmp_path / "run", hooks=hooks(*(dict(type="ModelEMA", **entry) for entry in entries))))


class Strict(ModelEMA):
    def after_step(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            super().after_step()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_on_cuda_an_update_never_waits_for_the_device(tmp_path):
    listed = hooks(dict(type=Strict, decay=0.6), dict(type=History))
    trainer = train(tmp_path / "run", model=dict(type=Mixed), device="cuda", hooks=listed)
    history = trainer.hooks[-1]
    torch.testing.assert_close(averaged(trainer), by_hand(history.start, history.results, lambda _: 0.6))
