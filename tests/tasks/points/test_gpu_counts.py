"""Point clouds on a device: a step's launches and waits on the pretend GPU, and its kernels on a real one."""

from pathlib import Path

import numpy as np
import pytest
import torch

from pimm import HookBase
from pimm.cli import main
from pimm.config import load_config, make_config
from pimm.datasets.collate import collate_fn
from pimm.engines.train import Trainer
from pimm.models import build_model
from tests.pretend_gpu import on_pretend_gpu
from tests.tasks.points.models.test_ptv3 import TINY, VERSIONS, cloud, joined
from tests.tasks.points.scans import forest, scan, write_scan


class Count(HookBase):
    """Keeps the launches and the waits of the last step."""

    def before_step(self):
        from tests.pretend_gpu import cuda

        self.earlier = cuda.launches(), cuda.waits.copy()

    def after_step(self):
        from tests.pretend_gpu import cuda

        self.result = cuda.launches() - self.earlier[0], dict(cuda.waits - self.earlier[1])


class Rooms(torch.utils.data.Dataset):
    """Patches of floor spread over 500 voxels, so that the curves are as deep as a ScanNet room's."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        corners = rng.integers(490, size=(3, 1, 3))
        voxels = np.unique((corners + np.argwhere(np.ones((5, 5, 1)))).reshape(-1, 3), axis=0)
        sample = dict(grid_coord=torch.from_numpy(voxels), coord=torch.from_numpy(voxels * 0.02).float())
        labels = torch.from_numpy(rng.integers(-1, 20, len(voxels)))
        return sample | dict(feat=torch.randn(len(voxels), 6), segment=labels, offset=torch.tensor([len(voxels)]))


def counted(cfg):
    cfg.hooks = [dict(type=Count)]
    trainer = Trainer(cfg)
    trainer.train()
    return next(hook for hook in trainer.hooks if isinstance(hook, Count)).result


def count_scannet_step():
    backbone = dict(type="PT-v3m1", order=TINY["order"], enc_patch_size=(128,) * 5, dec_patch_size=(128,) * 4)
    criteria = [dict(type="CrossEntropyLoss"), dict(type="LovaszLoss", ignore_index=-1)]
    model = dict(
        type="DefaultSegmentorV2", num_classes=20, backbone_out_channels=64, backbone=backbone, criteria=criteria
    )
    settings = dict(seed=0, max_iter=2, batch_size=2, num_worker=0, evaluate=False, device="cuda", enable_amp=True)
    data = dict(train=dict(type=Rooms))
    return counted(
        make_config(dict(settings, amp_dtype="bfloat16", model=model, data=data, optimizer=dict(type="AdamW")))
    )


def test_a_scannet_sized_step_keeps_to_its_counts():
    launches, waits = on_pretend_gpu(count_scannet_step)
    print(launches, waits)
    assert launches <= 4000 and sum(waits.values()) <= 6, (launches, waits)


def count_starter_step():
    write_scan(Path("scans/a.laz"), scan(2000))
    main(["init", "project", "--task", "segmentation"])
    # The counts follow the model, so the tiles can be small. All else is what the starter chooses on a GPU.
    options = dict(
        save_path="run", data_root="scans", holdout=0, max_iter=2, tile_points=150, num_worker=0, evaluate=False
    )
    cfg = load_config("project/config.py", options)
    assert cfg.enable_amp and cfg.amp_dtype == "bfloat16"
    return counted(cfg)


def test_the_starter_s_step_keeps_to_its_counts():
    launches, waits = on_pretend_gpu(count_starter_step)
    print(launches, waits)
    assert launches <= 1800 and sum(waits.values()) <= 6, (launches, waits)


def compare_with_the_cpu(version):
    torch.manual_seed(0)
    model = build_model(dict(TINY, type=version, drop_path=0.0)).double()
    batch = joined(cloud(70, 6), cloud(3, 2), cloud(40, 40))  # With shared voxels.
    results = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(1)
        output = model.to(device)({key: value.to(device) for key, value in batch.items()}).feat
        gradients = torch.autograd.grad(output.sin().sum(), list(model.parameters()))
        results.append([tensor.detach().cpu() for tensor in (output, *gradients)])
    return results


def compare_both_versions():
    return [compare_with_the_cpu(version) for version in VERSIONS]


def test_the_device_gives_the_cpu_s_features_and_gradients():
    for on_cpu, on_device in on_pretend_gpu(compare_both_versions):
        torch.testing.assert_close(on_device, on_cpu)


@pytest.mark.gpu
def test_a_real_gpu_gives_the_cpu_s_features_and_gradients():
    for on_cpu, on_device in compare_both_versions():
        torch.testing.assert_close(on_device, on_cpu)


@pytest.mark.gpu
def test_attention_takes_a_fused_kernel_that_needs_no_graph_for_each_shape():
    model = build_model(dict(type="PT-v3m2", in_channels=6, order=TINY["order"])).cuda()
    batch = {key: value.cuda() for key, value in collate_fn([Rooms()[0], Rooms()[1]]).items()}
    with torch.profiler.profile() as profile, torch.autocast("cuda", torch.bfloat16):
        model(batch)
    kernels = {event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")}
    assert kernels and all("flash" in name or "efficient" in name for name in kernels), kernels


def count_other_starters():
    results = {}
    for task in ("instances", "pretraining"):
        assert main(["init", task, "--task", task]) == 0
        for batch_size in (2, 6):
            options = dict(data_root="forest", max_iter=2, batch_size=batch_size, tile_points=150, num_worker=0)
            cfg = load_config(f"{task}/config.py", options | dict(save_path=f"{task}{batch_size}", holdout=0))
            launches, waits = counted(cfg)
            results[task, batch_size] = launches, sum(waits.values())
    return results


def test_instances_and_pre_training_do_not_loop_over_clouds():
    write_scan(Path("forest/a.npz"), forest(3, 3))
    counts = on_pretend_gpu(count_other_starters)
    assert counts["instances", 6][1] <= 1, counts
    for task in ("instances", "pretraining"):
        (launches, waits), (more_launches, more_waits) = counts[task, 2], counts[task, 6]
        assert more_launches <= 1.03 * launches and more_waits == waits, counts
