import pytest
import torch
from PIL import Image
from torch import nn

from pimm.checkpoint.weights import read_weights
from pimm.engines.train import build_trainer
from pimm.models import build_model
from pimm.tasks.diffusion.models.scoring import fixed_noise
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from tests.support import Net, Points, assert_same, config, hooks, rows, run_ranks, scalars, train, weights
from tests.tasks.diffusion.denoising import Call, Pictures, denoising

SIGMAS = [0.002 * 40000 ** (level / 4) for level in (1, 2, 3, 4)]
SIZES, BATCH_SIZES = (1, 5, 11), (1, 3, 7)


def validation(**arguments):
    return dict(type="ValLossComputation", **dict(every_n=2) | arguments)


def every_case(folder, is_denoiser, **changes):
    """One run with an instance for each size and batch size. Returns its weights and the figures of its last step."""
    dataset = dict(type=Pictures, seed=1) if is_denoiser else dict(type=Points, empty=(3,))
    base = denoising() if is_denoiser else dict(model=dict(type=Net, dropout=0.5), epoch=1)
    sets = {f"{size}by{batch}": dataset | dict(size=size) for size in SIZES for batch in BATCH_SIZES}
    data = dict(train=dict(type=dataset["type"], size=8), **sets)
    listed = [validation(val_dataset_name=name, batch_size=int(name[-1])) for name in sets]
    trainer = train(folder, **base | dict(data=data, hooks=hooks(*listed)) | changes)
    return weights(trainer), rows(folder)[-1]


def direct_x0_errors(state, size):
    model = build_model(denoising()["model"]).eval()
    model.load_state_dict(state)
    samples = [Pictures(seed=1)[index] for index in range(size)]
    x0 = torch.stack([sample["image"] for sample in samples]) / 127.5 - 1
    condition = dict(label=torch.tensor([sample["category"] for sample in samples]))
    noise = fixed_noise(x0, range(size))
    with torch.no_grad():
        estimates = [model.denoise(x0 + s * noise, torch.full((size,), s), condition) for s in SIGMAS]
    return [(estimate - x0).double().square().mean().item() for estimate in estimates]


def direct_loss(state, size):
    model = Net(dropout=0.5).eval()
    model.load_state_dict(state)
    points = Points(size, empty=(3,))
    return model(torch.utils.data.default_collate([points[index] for index in range(size)]))["loss"].item()


def assert_exact(state, row, is_denoiser):
    for size in SIZES:
        errors = direct_x0_errors(state, size) if is_denoiser else [direct_loss(state, size)]
        for name in (f"{size}by{batch}" for batch in BATCH_SIZES):
            assert row[f"val_samples/reg/{name}"] == size
            assert row[f"val_loss/reg/{name}"] == pytest.approx(sum(errors) / len(errors), abs=1e-6)
            for sigma, error in zip(SIGMAS, errors, strict=True) if is_denoiser else ():
                assert row[f"val_mse_reg/Sigma{sigma:.5f}/{name}"] == pytest.approx(error, abs=1e-6)


@pytest.mark.parametrize("is_denoiser", [True, False])
def test_the_figure_equals_a_direct_computation(tmp_path, is_denoiser):
    assert_exact(*every_case(tmp_path / "run", is_denoiser), is_denoiser)


def both_models(folder, strategy):
    return [every_case(folder / str(kind), kind, parallel=dict(strategy=strategy)) for kind in (True, False)]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_the_figure_is_exact_on_two_ranks_with_uneven_and_empty_shares(tmp_path, strategy):
    denoiser, other = run_ranks(2, both_models, tmp_path, strategy)[0]
    assert_exact(*denoiser, True)
    assert_exact(*other, False)


class PictureStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Pictures(seed=1)[index] for index in range(comm.get_rank(), 5, comm.get_world_size()))


def on_a_stream(folder):
    drawing = dict(n_viz_sample=3, guidance=[])
    changes = denoising(hooks=hooks(validation(batch_size=2, **drawing)), parallel=dict(strategy="fsdp2"))
    changes["data"]["val"] = dict(type=PictureStream)
    return weights(train(folder, **changes)), rows(folder)[-1]


def test_a_stream_that_ends_unevenly_is_scored_exactly_and_fills_the_grid(tmp_path):
    state, row = run_ranks(2, on_a_stream, tmp_path / "run")[0]
    assert row["val_samples/reg"] == 5
    assert Image.open(tmp_path / "run/samples/step_00000002_val_x0_pred_reg.png").width // 48 == 3
    assert row["val_loss/reg"] == pytest.approx(sum(direct_x0_errors(state, 5)) / 4, abs=1e-6)


def test_the_figure_repeats_and_ignores_the_workers_and_the_seed(tmp_path):
    figures = []
    for seed, workers in ((1, 0), (2, 2)):
        listed = hooks(validation(batch_size=2), Call(lambda trainer: trainer.hooks[3].validate()))
        start = dict(weight=str(tmp_path / "1")) if figures else {}
        changes = denoising(hooks=listed, seed=seed, num_worker=workers, optimizer=dict(type="SGD", lr=0.0), **start)
        figures += train(tmp_path / str(seed), **changes).hooks[-1].results
    assert len(figures) == 4 and all(figure == figures[0] for figure in figures)


class Gaussians(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return {"x": 0.5 * torch.randn(4096, generator=torch.Generator().manual_seed(index))}


class Ideal(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, batch):
        return {"loss": self.unused.sum()}

    def get_x0_and_condition(self, batch):
        return batch["x"], None

    def denoise(self, x, sigma, condition):
        return x * 0.25 / (0.25 + sigma[:, None] ** 2)


def test_an_ideal_denoiser_of_gaussian_data_meets_the_closed_form(tmp_path):
    data = dict(train=dict(type=Gaussians), val=dict(type=Gaussians), allow_overlap=True)
    train(tmp_path / "run", model=dict(type=Ideal), data=data, max_iter=2, hooks=hooks(validation(batch_size=7)))
    row = rows(tmp_path / "run")[-1]
    expected = [0.25 * sigma**2 / (0.25 + sigma**2) for sigma in SIGMAS]
    tolerance = 4 * (2 / (64 * 4096)) ** 0.5  # Four standard errors of a mean of squared Gaussians.
    for name, error in zip(("0.02828", "0.40000", "5.65685", "80.00000"), expected, strict=True):
        assert row[f"val_mse_reg/Sigma{name}"] == pytest.approx(error, rel=tolerance)
    assert row["val_loss/reg"] == pytest.approx(sum(expected) / 4, rel=tolerance)


def test_live_and_averaged_weights_are_scored_side_by_side_in_every_writer(tmp_path):
    listed = hooks(validation(), validation(is_ema=False), dict(type="ModelEMA", decay=0.5))
    trainer = train(tmp_path / "run", **denoising(hooks=listed))
    row, board, log = rows(tmp_path / "run")[-1], scalars(tmp_path / "run"), (tmp_path / "run/train.log").read_text()
    for kind, state in (("reg", weights(trainer)), ("ema", read_weights(tmp_path / "run", ema=True))):
        assert row[f"val_loss/{kind}"] == pytest.approx(sum(direct_x0_errors(state, 5)) / 4, abs=1e-6)
        assert board[f"val_loss/{kind}"] == [(2, pytest.approx(row[f"val_loss/{kind}"]))]
        assert f"val_loss/{kind}: " in log and f"val_mse_{kind}/Sigma0.40000: " in log
    assert row["val_loss/reg"] != row["val_loss/ema"]


@pytest.mark.parametrize(
    ("arguments", "count"), [({}, 100), (dict(max_eval_samples=None), 103), (dict(is_debug=True), 2)]
)
def test_the_first_samples_are_taken(tmp_path, arguments, count):
    data = dict(train=dict(type=Points), val=dict(type=Points, size=103))
    trainer = train(tmp_path / "run", data=data, hooks=hooks(validation(every_n=3, step_size=2, **arguments)))
    (row,) = [row for row in rows(tmp_path / "run") if "val_loss/reg" in row]
    first = torch.utils.data.default_collate([Points(103)[index] for index in range(count)])
    assert (row["step"], row["val_samples/reg"]) == (6, count)
    assert row["val_loss/reg"] == pytest.approx(trainer.module(first)["loss"].item(), abs=1e-6)


class Typed(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"x": torch.ones(2), "id": index, "pixels": torch.ones(2, dtype=torch.uint8), "prompt": "a cat"}


class Witness(nn.Module):
    input_caption_key = "words"

    def __init__(self):
        super().__init__()
        self.layer, self.frozen = nn.Linear(2, 1).double(), nn.Dropout()

    def train(self, mode=True):
        super().train(mode)
        self.frozen.eval()
        return self

    def forward(self, batch):
        if not self.training:
            self.seen = batch, torch.is_grad_enabled(), self.layer.training
        return {"loss": self.layer(batch["x"].double()).mean()}


def test_the_pass_casts_floats_alone_and_restores_each_mode(tmp_path):
    modes = Call(lambda trainer: (trainer.module.layer.training, trainer.module.frozen.training))
    data = dict(train=dict(type=Typed), val=dict(type=Typed), allow_overlap=True)
    trainer = train(tmp_path / "run", model=dict(type=Witness), data=data, hooks=hooks(validation(), modes))
    batch, has_gradients, was_training = trainer.module.seen
    assert [batch[key].dtype for key in ("x", "id", "pixels")] == [torch.float64, torch.int64, torch.uint8]
    assert batch["words"] == ["a cat"] and not has_gradients and not was_training
    assert trainer.hooks[-1].results == [(True, False)] * 2


class Centring(Net):
    """Keeps a running mean of its inputs in either mode, as the observers of quantisation-aware training do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, batch):
        self.mean.lerp_(batch["x"].mean(dim=0), 0.5)
        return super().forward(batch | dict(x=batch["x"] - self.mean))


def test_buffers_that_move_in_eval_mode_are_put_back(tmp_path):
    changes = dict(model=dict(type=Centring), data=dict(train=dict(type=Points), val=dict(type=Points, size=5)))
    assert_same(train(tmp_path / "seen", hooks=hooks(validation()), **changes), train(tmp_path / "bare", **changes))


def test_the_lowest_figure_saves_the_best_at_its_step(tmp_path):
    data = dict(train=dict(type=Points), val=dict(type=Points, size=5))
    listed = hooks(
        validation(every_n=1, select_best=True), Call(lambda t: {k: v.clone() for k, v in weights(t).items()})
    )
    trainer = train(
        tmp_path / "run", data=data, hooks=listed, batch_size=3, optimizer=dict(type="SGD", lr=0.8, momentum=0.9)
    )
    lowest = min(rows(tmp_path / "run"), key=lambda row: row["val_loss/reg"])
    best = torch.load(tmp_path / "run/model/model_best.pth", weights_only=True)
    assert lowest["step"] % 4, "The case must have its best step inside a round."
    assert (best["global_step"], best["best_metric_value"]) == (lowest["step"], lowest["val_loss/reg"])
    assert_same(dict(best["state_dict"]), trainer.hooks[-1].results[lowest["step"] - 1])


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ([validation(is_ema=True)], "is_ema=True.*ModelEMA"),
        ([validation(val_dataset_name="vall")], "no dataset data.vall.*'val'"),
        ([validation(val_dataset_name="none")], "data.none.*empty"),
        ([validation(), validation(batch_size=2)], "val_loss/reg too"),
        ([validation(is_ema=True), validation(), dict(type="ModelEMA")], "val_loss/ema too"),
        ([validation(select_best=True), validation(select_best=True, val_dataset_name="train")], "all but one"),
        ([validation(batch_size=0)], "batch_size=0"),
        ([validation(guidence=[1])], "Did you mean 'guidance'"),
    ],
)
def test_mistakes_show_at_start_up(tmp_path, listed, message):
    data = dict(train=dict(type=Points), val=dict(type=Points, size=5), none=dict(type=Points, size=0))
    with pytest.raises(ConfigError, match=message):
        build_trainer(config(tmp_path / "run", data=data, hooks=hooks(*listed)))
    assert not (tmp_path / "run").exists()


def test_a_run_that_is_shorter_than_the_period_is_validated_at_its_end(tmp_path):
    train(tmp_path / "run", **denoising(hooks=hooks(validation(every_n=50))))
    assert ["val_loss/reg" in row for row in rows(tmp_path / "run")] == [False, True]


def test_a_unet_of_diffusers_trains_and_is_scored_and_drawn(tmp_path):
    pytest.importorskip("diffusers")
    backbone = dict(
        type="diffusers.UNet2DModel",
        in_channels=1,
        out_channels=1,
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=4,
        num_class_embeds=4,
    )
    model = denoising()["model"] | dict(backbone=backbone, condition=dict(class_labels="category"))
    listed = [validation(every_n=4, run_at_start=True, batch_size=5, guidance=[1], num_sampling_step=1)]
    train(tmp_path / "run", **denoising(model=model, epoch=4, hooks=hooks(*listed)))
    first, *_, last = (row["val_loss/reg"] for row in rows(tmp_path / "run") if "val_loss/reg" in row)
    assert last < first
    assert (tmp_path / "run/samples/step_00000008_val_generated_reg.png").is_file()


@pytest.mark.gpu
def test_on_cuda_the_figure_is_the_cpus_and_the_cache_is_freed(tmp_path, monkeypatch):
    freed = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    trainer = train(tmp_path / "run", **denoising(device="cuda", hooks=hooks(validation(batch_size=3))))
    state = {key: value.cpu() for key, value in weights(trainer).items()}
    assert rows(tmp_path / "run")[-1]["val_loss/reg"] == pytest.approx(sum(direct_x0_errors(state, 5)) / 4, abs=1e-5)
    assert freed
