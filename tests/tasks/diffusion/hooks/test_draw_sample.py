import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pimm.engines.train import build_trainer
from pimm.tasks.diffusion.models.scoring import fixed_noise
from pimm.utils.errors import ConfigError
from tests.support import config, hooks, rows, run_ranks, train
from tests.tasks.diffusion.denoising import Call, Pictures, denoising

TILE = 48 + 2  # A 4 x 4 sample enlarged, and the gap before it.


def drawing(**arguments):
    return dict(type="EveryNDrawSample", **dict(every_n=1, n_viz_sample=3, num_sampling_step=2) | arguments)


def picture(folder, step, kind):
    return np.array(Image.open(folder / f"samples/step_{step:08d}_{kind}.png")).astype(int)


def test_grids_have_a_row_for_each_level_or_guidance_and_the_truth_last(tmp_path):
    train(tmp_path / "run", **denoising(hooks=hooks(drawing(guidance=[0, 3]), dict(type="ModelEMA"))))
    for kind, height in (("x0_pred_ema", 5), ("generated_ema", 3)):
        grid = picture(tmp_path / "run", 2, kind)
        assert grid.shape == (height * TILE + 2, 3 * TILE + 2, 3)
        for column in range(3):
            shown = grid[-TILE:-2:12, column * TILE + 2 : (column + 1) * TILE : 12, 0]
            assert shown.tolist() == Pictures(seed=1)[column]["image"][0].tolist()
    board = EventAccumulator(str(tmp_path / "run")).Reload()
    assert {tag: [event.step for event in board.Images(tag)] for tag in board.Tags()["images"]} == {
        "x0_pred/ema": [1, 2],
        "generated/ema": [1, 2],
    }
    assert "x0_pred_mse_ema_image/Sigma0.40000" in rows(tmp_path / "run")[0]


@pytest.mark.parametrize(("lr", "is_same"), [(0.0, True), (0.01, False)])
def test_two_steps_differ_by_their_weights_alone(tmp_path, lr, is_same):
    train(tmp_path / "run", **denoising(hooks=hooks(drawing()), optimizer=dict(type="SGD", lr=lr)))
    for kind in ("x0_pred_reg", "generated_reg"):
        assert np.array_equal(picture(tmp_path / "run", 1, kind), picture(tmp_path / "run", 2, kind)) == is_same


def test_x0_pred_returns_the_grid_the_errors_and_the_levels(tmp_path):
    batch = torch.utils.data.default_collate([Pictures()[index] for index in range(4)])
    call = Call(lambda trainer: trainer.hooks[3].x0_pred(trainer, trainer.model, batch, {}, None, 1))
    trainer = train(tmp_path / "run", **denoising(hooks=hooks(drawing(every_n=0, n_sigmas_for_x0_prediction=2), call)))
    grid, errors, sigmas = trainer.hooks[-1].results[-1]
    x0, condition = trainer.module.eval().get_x0_and_condition(batch)
    noise = fixed_noise(x0, range(4))
    expected = [(trainer.module.denoise(x0 + s * noise, torch.full((4,), s), condition) - x0) ** 2 for s in (0.4, 80.0)]
    assert grid.shape == (3, 3 * TILE + 2, 3 * TILE + 2) and sigmas.tolist() == pytest.approx([0.4, 80])
    torch.testing.assert_close(errors, torch.stack([squares.mean() for squares in expected]))


def test_a_video_is_drawn_as_three_frames_and_as_a_file_that_plays(tmp_path):
    av = pytest.importorskip("av")
    train(tmp_path / "run", **denoising((3, 5, 4, 4), hooks=hooks(drawing(every_n=2, guidance=0))))
    clip = Pictures(shape=(3, 5, 4, 4), seed=1)[0]["video"].permute(1, 2, 3, 0)
    truth = picture(tmp_path / "run", 2, "generated_reg")[-TILE:-2:12]
    for place, frame in enumerate((0, 2, 4)):
        assert truth[:, 2 + 49 * place : 50 + 49 * place : 12].tolist() == clip[frame].tolist()
    with av.open(tmp_path / "run/samples/step_00000002_generated_reg.mp4") as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    assert np.abs(frames[:, -TILE + 6 : -2 : 12, 8:TILE:12].astype(int) - clip.numpy()).mean() < 4
    assert "x0_pred_mse_reg_video/Sigma0.40000" in rows(tmp_path / "run")[-1]


def test_grids_reach_wandb(tmp_path):
    train(tmp_path / "run", **denoising(hooks=hooks(drawing(every_n=2)), use_wandb=True))
    sent = [np.array(Image.open(file)) for file in (tmp_path / "run").glob("wandb/offline-*/files/media/**/*.png")]
    for kind in ("x0_pred_reg", "generated_reg"):
        assert any(np.array_equal(one, picture(tmp_path / "run", 2, kind)) for one in sent)


def draw_frozen(folder, **changes):
    own = hooks(dict(type="ModelEMA"), drawing(every_n=2))
    train(folder, **denoising(hooks=own, optimizer=dict(type="SGD", lr=0.0), **changes))


def draw_both_ways(folder):
    for strategy in ("ddp", "fsdp2"):
        draw_frozen(folder / strategy, parallel=dict(strategy=strategy))


def test_two_ranks_draw_what_one_draws(tmp_path):
    draw_frozen(tmp_path / "one")
    run_ranks(2, draw_both_ways, tmp_path)
    for strategy in ("ddp", "fsdp2"):
        for kind in ("x0_pred_ema", "generated_ema"):
            assert np.array_equal(picture(tmp_path / strategy, 2, kind), picture(tmp_path / "one", 2, kind))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(hooks=[drawing()]), "get_x0_and_condition and denoise, unlike Net"),
        (denoising(hooks=[drawing(), drawing()]), "generated/reg too"),
        (denoising(hooks=[drawing(guidance=[], do_x0_prediction=False)]), "nothing to draw"),
        (denoising(hooks=[drawing(guidance="3")]), "list of numbers"),
        (denoising(hooks=[drawing(is_ema=True)]), "ModelEMA"),
    ],
)
def test_mistakes_show_at_start_up(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        build_trainer(config(tmp_path / "run", **changes))
