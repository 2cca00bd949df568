"""The hooks that only watch: together they leave training bit-identical, and resume with the same logs and files."""

import pytest

from pimm.checkpoint.weights import read_weights
from tests.support import assert_resumes_everywhere, assert_same, hooks, rows, run_ranks, train
from tests.tasks.diffusion.denoising import Call, denoising
from tests.tasks.points.clouds import segmentation, write_clouds

GENERAL = [
    dict(type="ModelHook"),
    dict(type="ParameterCounter"),
    dict(type="ModelEMA"),
    dict(type="GradientNormLogger"),
    dict(type="ResourceUtilizationLogger", log_frequency=1),
    dict(type="GarbageHandler", interval=100),
    dict(type="RuntimeProfiler", warm_up=1, row_limit=1),
]
FOR_DENOISERS = [
    dict(type="ValLossComputation", every_n=1, batch_size=3, select_best=True),
    dict(type="EveryNDrawSample", every_n=3, n_viz_sample=2, guidance=[1], num_sampling_step=1),
]
FOR_CLOUDS = [
    dict(type="SemSegEvaluator", is_ema=True),
    dict(type="ValLossComputation", every_n=1, is_ema=False),
    dict(type="PreciseEvaluator"),
]


def check(folder, listed, steps=None, **changes):
    observed = hooks(*GENERAL, *listed, dict(type="EarlyStopping"))
    straight = assert_resumes_everywhere(folder, steps, without=("resources",), hooks=observed, **changes)
    assert_same(straight, train(folder / "bare", **changes))
    for stopped in folder.glob("stopped-*"):
        for file in ("model_last.pth", "model_best.pth"):
            assert_same(*(read_weights(run / "model" / file, ema=True) for run in (stopped, folder / "straight")))
        for file in [*folder.glob("straight/samples/*"), *folder.glob("straight/result/*")]:
            assert file.read_bytes() == (stopped / file.parent.name / file.name).read_bytes()


def check_denoiser(folder, steps=None, strategy="ddp"):
    check(folder, FOR_DENOISERS, steps, **denoising(epoch=2, parallel=dict(strategy=strategy)))


def check_clouds(folder, root, steps=None, strategy="ddp"):
    backbone = dict(type="VoxelPoolNet", in_channels=3, channels=8, num_classes=3)
    model = dict(type="DefaultSegmentor", backbone=backbone, criteria=[dict(type="CrossEntropyLoss")])
    check(folder, FOR_CLOUDS, steps, **segmentation(root, model=model, parallel=dict(strategy=strategy)))


def test_with_a_denoiser(tmp_path):
    check_denoiser(tmp_path)


def test_with_point_clouds(tmp_path):
    check_clouds(tmp_path, write_clouds(tmp_path / "data"))


def rehearse_all(trainer):
    for hook in trainer.hooks:
        hook.rehearse()


def test_rehearsal_does_the_work_that_is_due_later(tmp_path):
    late = [dict(type="SemSegEvaluator", every_n_steps=99), dict(type="ValLossComputation", every_n=99)]
    late += [dict(type=name, log_frequency=99) for name in ("GradientNormLogger", "ResourceUtilizationLogger")]
    listed = hooks(*late, dict(type="PreciseEvaluator"), Call(rehearse_all))
    train(tmp_path / "run", **segmentation(write_clouds(tmp_path / "data"), hooks=listed, max_iter=2))
    first = rows(tmp_path / "run")[0]
    assert first.keys() >= {"val/mIoU", "val_loss/reg", "grad_norm/total", "resources/cpu_percent", "test/mIoU"}


def check_both(folder, root, strategy):
    check_denoiser(folder / "denoiser", [3], strategy)
    check_clouds(folder / "clouds", root, [3], strategy)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_on_two_ranks(tmp_path, strategy):
    run_ranks(2, check_both, tmp_path, write_clouds(tmp_path / "data", test=1), strategy)
