"""A project written for Pointcept, with nothing changed but its imports."""

import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import Registry as MMEngineRegistry

from pimm import DATASETS, MODELS, HookBase
from pimm.cli import main
from pimm.config import load_config
from pimm.engines.train import build_trainer
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.events import get_event_storage
from pimm.utils.timer import Timer
from tests.support import assert_same, rows, run_ranks, scalars, train
from tests.tasks.points.clouds import Pointwise, segmentation, write_clouds

RUNTIME = """
    weight = None
    resume = False
    evaluate = True
    test_only = False
    seed = None
    save_path = "exp/default"
    num_worker = 16
    batch_size = 16
    gradient_accumulation_steps = 1
    batch_size_val = None
    batch_size_test = None
    epoch = 100
    eval_epoch = 100
    clip_grad = None
    sync_bn = False
    enable_amp = False
    amp_dtype = "float16"
    empty_cache = False
    empty_cache_per_epoch = False
    find_unused_parameters = False
    detect_anomaly = False
    deterministic = False
    matmul_precision = None
    prefetch_factor = None
    enable_wandb = False
    wandb_project = "pointcept"
    wandb_run_name = wandb_entity = wandb_group = wandb_job_type = wandb_tags = wandb_run_id = wandb_key = None
    mix_prob = 0
    param_dicts = None
    hooks = [
        dict(type="CheckpointLoader"),
        dict(type="ModelHook"),
        dict(type="IterationTimer", warmup_iter=2),
        dict(type="InformationWriter"),
        dict(type="SemSegEvaluator"),
        dict(type="CheckpointSaver", save_freq=None),
        dict(type="PreciseEvaluator", test_last=False),
    ]
    train = dict(type="DefaultTrainer")
    test = dict(type="SemSegTester", verbose=True)
"""

EXPERIMENT = """
    from tests.tasks.points.clouds import NAMES

    _base_ = ["../_base_/default_runtime.py"]

    seed = 3
    batch_size = 4
    num_worker = 0
    mix_prob = 0.8
    model = dict(
        type="DefaultSegmentorV2",
        num_classes=3,
        backbone_out_channels=8,
        backbone=dict(type="VoxelPoolNet", in_channels=3, channels=8),
        criteria=[
            dict(type="CrossEntropyLoss", loss_weight=1.0, ignore_index=-1),
            dict(type="LovaszLoss", mode="multiclass", loss_weight=1.0, ignore_index=-1),
        ],
    )
    epoch = 4
    eval_epoch = 2
    optimizer = dict(type="AdamW", lr=0.006, weight_decay=0.05)
    scheduler = dict(
        type="OneCycleLR", max_lr=[0.006, 0.0006], pct_start=0.3, anneal_strategy="cos", div_factor=10.0
    )
    param_dicts = [dict(keyword="seg_head", lr=0.0006)]
    dataset_type = "DefaultDataset"
    data_root = "data"
    grid = dict(type="GridSample", grid_size=0.3, hash_type="fnv", return_grid_coord=True)
    finish = [dict(type="CenterShift", apply_z=False), dict(type="NormalizeColor"), dict(type="ToTensor")]
    data = dict(
        num_classes=3,
        ignore_index=-1,
        names=NAMES,
        allow_overlap=True,
        train=dict(
            type=dataset_type,
            split=("train", "val"),
            data_root=data_root,
            loop=1,
            transform=[
                dict(type="CenterShift", apply_z=True),
                dict(type="RandomDropout", dropout_ratio=0.2, dropout_application_ratio=0.2),
                *[dict(type="RandomRotate", angle=[-1 / 64, 1 / 64], axis=axis, p=0.5) for axis in "xy"],
                dict(type="ElasticDistortion", distortion_params=[[0.2, 0.4], [0.8, 1.6]]),
                dict(type="ChromaticAutoContrast", p=0.2, blend_factor=None),
                dict(grid, mode="train"),
                dict(type="SphereCrop", point_max=102400, mode="random"),
                *finish,
                dict(type="Collect", keys=("coord", "grid_coord", "segment", "instance"), feat_keys=("color",)),
            ],
            test_mode=False,
        ),
        val=dict(
            type=dataset_type,
            split="val",
            data_root=f"{data_root}/",
            transform=[
                dict(type="Copy", keys_dict={"segment": "origin_segment"}),
                dict(grid, mode="train", return_inverse=True),
                *finish,
                dict(type="Collect", keys=("coord", "segment", "origin_segment", "inverse"), feat_keys=("color",)),
            ],
            test_mode=False,
        ),
        test=dict(
            type=dataset_type,
            split="test",
            data_root=data_root,
            transform=[dict(type="CenterShift", apply_z=True)],
            test_mode=True,
            test_cfg=dict(
                voxelize=dict(grid, mode="test"),
                crop=None,
                post_transform=[*finish, dict(type="Collect", keys=("coord", "index"), feat_keys=("color",))],
                aug_transform=[
                    [dict(type="RandomRotateTargetAngle", angle=[0.5], axis="z", center=[0, 0, 0], p=1)],
                    [dict(type="RandomScale", scale=[0.95, 0.95]), dict(type="RandomFlip", p=1)],
                ],
            ),
        ),
    )
    del grid, finish
"""
CONFIG = "configs/scenes/semseg.py"


@pytest.fixture(autouse=True)
def project(tmp_path):
    write_clouds(tmp_path / "data", train=3, test=1)
    for path, text in (("configs/_base_/default_runtime.py", RUNTIME), (CONFIG, EXPERIMENT)):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(textwrap.dedent(text))


def run(*options, extra_hook=None):
    cfg = load_config(CONFIG, options)
    if extra_hook:
        cfg.hooks.insert(4, dict(type=extra_hook))
    trainer = build_trainer(cfg)
    trainer.train()
    return trainer


def test_the_config_trains_validates_and_tests_without_a_warning():
    assert main(["train", "--config-file", CONFIG]) == 0
    logged = rows("exp/default")
    assert [row["step"] for row in logged if "val/mIoU" in row] == [4, 8] and "test/mIoU" in logged[-1]
    assert "WARNING" not in Path("exp/default/train.log").read_text()
    prediction = np.load("exp/default/result/scene0_pred.npy")
    Path("exp/default/result/scene0_pred.npy").unlink()
    options = ["save_path=exp/default", "weight=exp/default/model/model_best.pth"]
    assert main(["test", "--config-file", CONFIG, "--options", *options]) == 0
    assert len(prediction) == 60 and np.array_equal(np.load("exp/default/result/scene0_pred.npy"), prediction)


class Probe(HookBase):
    """Notes the state of things in a step."""

    def before_step(self):
        self.clouds = len(self.trainer.comm_info["input_dict"]["offset"])
        self.anomaly = torch.is_anomaly_enabled()
        self.trainer.module.seg_head.register_forward_hook(self.note)

    def note(self, module, inputs, output):
        setattr(self, "dtype" if module.training else "eval_dtype", output.dtype)

    def after_step(self):
        self.norm = torch.cat([p.grad.flatten() for p in self.trainer.model.parameters()]).norm()


@pytest.fixture
def torch_settings():
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")


EFFECTS = {
    "mix_prob=1": lambda trainer, probe: probe.clouds == 2,
    "mix_prob=0": lambda trainer, probe: probe.clouds == 4,
    "data.train.loop=3": lambda trainer, probe: trainer.global_step == 6,
    "gradient_accumulation_steps=2": lambda trainer, probe: (trainer.global_step, trainer.samples_seen) == (1, 8),
    "epoch=2 eval_epoch=100": lambda trainer, probe: (trainer.max_epoch, len(trainer.train_loader)) == (2, 2),
    "epoch=3 eval_epoch=1": lambda trainer, probe: (trainer.max_epoch, len(trainer.train_loader)) == (1, 6),
    "evaluate=False": lambda trainer, probe: trainer.val_loader is None and "val/mIoU" not in rows("exp/default")[-1],
    "test_only=True": lambda trainer, probe: trainer.global_step == 0 and Path("exp/default/result").is_dir(),
    "batch_size_val=2": lambda trainer, probe: len(trainer.val_loader) == 3,
    "num_worker=1 prefetch_factor=3": lambda trainer, probe: trainer.cfg.num_worker_per_gpu == 1,
    "clip_grad=0.001": lambda trainer, probe: probe.norm == pytest.approx(0.001, rel=1e-3),
    "enable_amp=True": lambda trainer, probe: probe.dtype == torch.float16 and trainer.scaler.is_enabled(),
    "enable_amp=True amp_dtype=bfloat16": lambda trainer, probe: probe.dtype == torch.bfloat16,
    "enable_amp=True eval_amp=None": lambda trainer, probe: probe.eval_dtype == torch.float32,
    "eval_amp=True": lambda trainer, probe: (probe.dtype, probe.eval_dtype) == (torch.float32, torch.float16),
    "detect_anomaly=True": lambda trainer, probe: probe.anomaly,
    "deterministic=True": lambda trainer, probe: torch.are_deterministic_algorithms_enabled(),
    "matmul_precision=high": lambda trainer, probe: torch.get_float32_matmul_precision() == "high",
    "seed=None": lambda trainer, probe: f"seed = {trainer.cfg.seed}" in Path("exp/default/config.py").read_text(),
    "hooks.CheckpointSaver.save_freq=1": lambda trainer, probe: Path("exp/default/model/epoch_1.pth").is_file(),
}


@pytest.mark.parametrize("options", EFFECTS)
def test_each_runtime_key_takes_effect(options, torch_settings):
    trainer = run(
        *{option.partition("=")[0]: option for option in ("epoch=1", *options.split())}.values(), extra_hook=Probe
    )
    assert EFFECTS[options](trainer, trainer.hooks[4])


@pytest.mark.parametrize(("key", "calls"), [("empty_cache", 8), ("empty_cache_per_epoch", 2)])
def test_the_cache_is_emptied_on_request(monkeypatch, key, calls):
    emptied = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    run(f"{key}=True")
    assert len(emptied) == calls


def test_a_checkpoint_of_pointcept_starts_a_run_or_resumes_one():
    first = run("save_path=first")
    state = {f"module.student.{key}": value for key, value in first.module.state_dict().items()}
    theirs = dict(epoch=1, optimizer=first.optimizer.state_dict(), scheduler={}, scaler=None)
    torch.save(theirs | dict(state_dict=state, best_metric_value=np.float64(0.25)), "pretrained.pth")
    rule = ["hooks.0.keywords=module.student.", "hooks.0.replacement=module."]
    assert_same(build_trainer(load_config(CONFIG, ["weight=pretrained.pth", *rule])), first)
    state = {key.replace("student.", ""): value for key, value in state.items()}
    torch.save(theirs | dict(state_dict=state, best_metric_value=np.float64(0.25)), "half.pth")
    run("weight=half.pth", "resume=True", "save_path=second")
    assert [row["step"] for row in rows("second")] == [5, 6, 7, 8]


def test_their_optimizer_s_state_reaches_the_right_parameters():
    model = run("save_path=first", "epoch=1").module
    weights = dict(model.seg_head.named_parameters("seg_head")) | dict(model.backbone.named_parameters("backbone"))
    optimizer = torch.optim.Adagrad(weights.values())
    optimizer.step()
    torch.save(dict(epoch=2, state_dict=weights, optimizer=optimizer.state_dict()), "theirs.pth")
    cfg = load_config(CONFIG, ["weight=theirs.pth", "resume=True", "param_dicts=None", "scheduler=None"])
    cfg.optimizer = dict(type="Adagrad")
    trainer = build_trainer(cfg)
    trainer.train()
    for name, parameter in trainer.module.named_parameters():
        assert torch.equal(trainer.optimizer.state[parameter]["sum"], optimizer.state[weights[name]]["sum"])


class TheirHook(HookBase):
    """Touches the trainer only as Pointcept's own hooks do."""

    def __init__(self):
        self.timer, self.seen = Timer(), []

    def before_train(self):
        trainer, cfg = self.trainer, self.trainer.cfg
        assert self in trainer.hooks and (trainer.start_epoch, trainer.start_iter, trainer.scaler) == (0, 0, None)
        assert cfg.scheduler.total_steps == trainer.max_epoch * len(trainer.train_loader) and not cfg.enable_wandb
        assert (cfg.batch_size_per_gpu * comm.get_world_size(), cfg.batch_size_val_per_gpu) == (4, 1)
        assert (len(trainer.train_loader.dataset), cfg.num_worker_per_gpu, cfg.seed) == (8, 0, 3)
        assert (trainer.writer is not None) == comm.is_main_process()
        self.model = trainer.model.module if comm.get_world_size() > 1 else trainer.model

    def before_step(self):
        batch = self.trainer.comm_info["input_dict"]
        self.trainer.comm_info["input_dict"] = batch | {"feat": batch["feat"] * 0.5}

    def after_step(self):
        trainer, info = self.trainer, self.trainer.comm_info
        self.seen.append((trainer.epoch, info["epoch"], info["iter"], info["iter_per_epoch"], trainer.global_step))
        assert self.model.seg_head.weight.grad is not None and self.timer.seconds() > 0
        assert trainer.scheduler.get_last_lr()[0] == trainer.optimizer.param_groups[0]["lr"]
        trainer.storage.put_scalar("mine", info["model_output_dict"]["loss"].item())
        info["iter_info"] += f"Mine: {trainer.storage.history('mine').val:.4f} "

    def after_epoch(self):
        trainer = self.trainer
        trainer.model.eval()
        for batch in trainer.val_loader:
            with torch.no_grad():
                classes = trainer.model(batch)["seg_logits"].argmax(dim=1)
            get_event_storage().put_scalar("predicted", np.bincount(classes.numpy(), minlength=3))
        counts = comm.gather(trainer.storage.history("predicted").total)
        trainer.logger.info(f"Mean of mine: {trainer.storage.history('mine').avg:.4f}")
        if trainer.writer is not None:
            assert sum(counts).shape == (3,)
            trainer.writer.add_scalar("mine/mean", trainer.storage.history("mine").avg, trainer.epoch + 1)

    def after_train(self):
        assert self.trainer.samples_seen == 32 and 0 <= self.trainer.best_metric_value <= 1


def run_their_hook(*options):
    trainer = run(*options, extra_hook=TheirHook)
    assert trainer.hooks[4].seen == [(step // 4, step // 4, step % 4, 4, step + 1) for step in range(8)]
    comm.synchronize()
    assert "Mine: " in Path("exp/default/train.log").read_text()
    means = [row["train/loss"] for row in rows("exp/default") if "train/loss" in row]
    assert [step for step, _ in scalars("exp/default")["mine/mean"]] == [1, 2] and len(means) == 2
    return getattr(trainer.model, "find_unused_parameters", None)


def test_a_hook_written_for_pointcept_works():
    run_their_hook()


def with_batch_norm():
    return torch.nn.Sequential(torch.nn.BatchNorm1d(3))


def on_ranks():
    changes = segmentation(Path("data"), sync_bn=True)
    changes["model"]["backbone"] = dict(type=with_batch_norm)
    with pytest.raises(ConfigError, match="sync_bn=True needs CUDA"):
        train("refused", **changes)
    return run_their_hook("find_unused_parameters=True")


def test_on_two_ranks_the_hook_works_and_sync_bn_is_refused_without_cuda():
    assert run_ranks(2, on_ranks) == [True, True]


class TheirRegistry:
    """The part of Pointcept's `Registry` that its users rely on."""

    def __init__(self, name):
        self.name, self.module_dict = name, {}

    def register_module(self, name, module):
        self.module_dict[name] = module


@pytest.mark.parametrize("kind", [TheirRegistry, MMEngineRegistry])
def test_their_registries_are_adopted(monkeypatch, kind):
    class TheirDataset(DATASETS.get("DefaultDataset")):
        pass

    models, datasets = kind("models"), kind("datasets")
    models.register_module(name="SpUNet-v1m1", module=Pointwise)
    models.register_module(name="DefaultSegmentor", module=torch.nn.Identity)
    datasets.register_module(name="DefaultDataset", module=TheirDataset)
    for registry in (MODELS, DATASETS):
        monkeypatch.setattr(registry, "_adopted", [])
    with pytest.raises(ConfigError, match="Both models registries define DefaultSegmentor"):
        MODELS.adopt(models)
    MODELS.adopt(models, prefer="ours")
    DATASETS.adopt(datasets, prefer="theirs")
    changes = segmentation(Path("data"))
    changes["model"]["backbone"] = dict(type="SpUNet-v1m1")
    trainer = train("run", **changes)
    assert isinstance(trainer.module.backbone, Pointwise) and isinstance(trainer.train_loader.dataset, TheirDataset)
