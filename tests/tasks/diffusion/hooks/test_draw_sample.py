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
from tests.tasks.diffusion.pipelines import Captioned
from tests.tasks.diffusion.videos import pictures, write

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


def test_a_run_that_is_shorter_than_the_period_draws_at_its_end(tmp_path):
    train(tmp_path / "run", **denoising(hooks=hooks(drawing(every_n=50, guidance=[]))))
    assert [file.name for file in (tmp_path / "run/samples").iterdir()] == ["step_00000002_x0_pred_reg.png"]


def pipeline_run(folder, pretrained, data, **arguments):
    hook = drawing(guidance=[0, 2], num_sampling_step=1, n_sigmas_for_x0_prediction=1, **arguments)
    model = dict(type="DiffusersDenoiser", pretrained=pretrained, lora=dict(r=2))
    train(folder, model=model, data=dict(train=data), hooks=hooks(hook), max_iter=1, batch_size=1)


def test_prompts_get_a_column_each_and_files_of_any_shape_share_a_grid(tmp_path, saved):
    write(tmp_path / "files/wide.mp4", pictures(5, 16, 64), prompt="a dog")
    Image.new("RGB", (32, 32), "blue").save(tmp_path / "files/square.png")
    data = dict(type="VideoFiles", path="files", height=32, width=32, num_video_frames=5, buckets=True, caption="")
    pipeline_run(tmp_path / "run", saved("wan"), data | dict(cache="auto"), prompts=["a dog", "the cat", "a dog"])
    grid = picture(tmp_path / "run", 1, "generated_reg")
    assert grid.shape == (3 * (32 + 2) + 2, 2 + (32 + 2) + (3 * 64 + 2 + 2), 3)
    assert grid[-10, 10].tolist() != grid[-10, 40].tolist() == [128, 128, 128]  # The wide clip is less high.
    first, second, third = np.split(picture(tmp_path / "run", 1, "prompts_reg")[:, :-2], 3, axis=1)
    assert first.shape == (2 * 66 + 2, 3 * 64 + 4, 3)
    assert np.array_equal(first, third) and not np.array_equal(first, second)


def test_given_frames_have_a_red_border(tmp_path, saved):
    Image.new("RGB", (8, 8), "blue").save(tmp_path / "first.png")
    prompts = ["a dog", dict(prompt="a dog", image="first.png")]
    pipeline_run(tmp_path / "run", saved("cosmos-2.5"), dict(type=Captioned, family="cosmos-2.5"), prompts=prompts)

    def red_corners(kind, column):
        corners = picture(tmp_path / "run", 1, kind)[2, 2 + 196 * column :: 65][:3]
        return [corner.tolist() == [255, 0, 0] for corner in corners]

    assert red_corners("generated_reg", 0) == red_corners("x0_pred_reg", 1) == [True, False, False]
    assert [red_corners("prompts_reg", column) for column in (0, 1)] == [[False] * 3, [True, False, False]]


def test_grids_reach_wandb(tmp_path):
    train(tmp_path / "run", **denoising(hooks=hooks(drawing(every_n=2)), use_wandb=True))
    sent = [np.array(Image.open(file)) for file in (tmp_path / "run").glob("wandb/offline-*/files/media/**/*.png")]
    for kind in ("x0_pred_reg", "generated_reg"):
        assert any(np.array_equal(one, picture(tmp_path / "run", 2, kind)) for one in sent)


def draw_frozen(folder, **changes):
    listed = hooks(dict(type="ModelEMA"), drawing(every_n=2))
    train(folder, **denoising(hooks=listed, optimizer=dict(type="SGD", lr=0.0), **changes))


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
        (denoising(hooks=[drawing(prompts=["a cat"])]), "takes no text"),
        (denoising(hooks=[drawing(prompts=[dict(text="a cat")])]), "must be a text, or dict"),
    ],
)
def test_mistakes_show_at_start_up(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        build_trainer(config(tmp_path / "run", **changes))
