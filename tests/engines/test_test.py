import copy
import csv
import json
import os
import resource

import numpy as np
import pytest
import torch

from pimm.checkpoint.weights import read_weights
from pimm.cli import main
from pimm.engines.test import build_tester
from pimm.utils.errors import ConfigError
from tests.support import Points, config, hooks, run_ranks, train
from tests.tasks.points.clouds import (
    NAMES,
    collect,
    predict,
    read_clouds,
    reference_figures,
    segmentation,
    write_clouds,
)

THIN = dict(type="GridSample", grid_size=0.5, return_inverse=True)


@pytest.fixture
def root(tmp_path):
    """The data of a finished run in `run`."""
    root = write_clouds(tmp_path / "data")
    train(tmp_path / "run", **segmentation(root, hooks=hooks(dict(type="ModelEMA", decay=0.9))))
    return root


def run_tester(folder, root, test=None, **changes):
    return build_tester(
        config(folder, **segmentation(root, test=test, weight=str(root.parent / "run"), **changes))
    ).test()


def assert_covers_every_point(folder, root, state):
    clouds = read_clouds(root, "test")
    predictions = [np.load(folder / f"result/{name}_pred.npy") for name in clouds]
    for prediction, (coord, _) in zip(predictions, clouds.values(), strict=True):
        assert prediction.tolist() == predict(state, coord).tolist()
    expected = reference_figures(predictions, [labels for _, labels in clouds.values()])
    assert json.loads((folder / "result/metrics.json").read_text()) == pytest.approx(expected | {"format_version": 1})
    table = list(csv.DictReader((folder / "result/per_class.csv").read_text().splitlines()))
    assert [line["name"] for line in table] == NAMES
    assert np.mean([float(line["iou"]) for line in table]) == pytest.approx(expected["mIoU"])


@pytest.mark.parametrize("batch_size_test", [1, 3])
def test_views_voxels_and_crops_cover_every_point(tmp_path, root, batch_size_test):
    stages = dict(
        aug_transform=[[], [dict(type="ShufflePoint")]],
        voxelize=dict(type="GridSample", grid_size=0.3, mode="test"),
        crop=dict(type="SphereCrop", point_max=20, mode="all"),
        post_transform=collect("index"),
    )
    run_tester(tmp_path / "out", root, dict(test_cfg=stages), batch_size_test=batch_size_test)
    assert_covers_every_point(tmp_path / "out", root, read_weights(tmp_path / "run"))


def test_a_thinned_cloud_is_mapped_back_through_inverse(tmp_path, root):
    thinning = [dict(type="Copy"), THIN, dict(type="ShufflePoint")]
    figures = run_tester(tmp_path / "out", root, dict(transform=thinning))
    clouds, state = read_clouds(root, "test"), read_weights(tmp_path / "run")
    predictions = [np.load(tmp_path / f"out/result/{name}_pred.npy") for name in clouds]
    for prediction, (coord, _) in zip(predictions, clouds.values(), strict=True):
        voxel = (coord // 0.5) @ [4, 2, 1]
        for inside in (voxel == number for number in np.unique(voxel)):
            assert len(set(prediction[inside])) == 1 and prediction[inside][0] in predict(state, coord[inside])
    assert figures == pytest.approx(reference_figures(predictions, [labels for _, labels in clouds.values()]))


class Voter(torch.nn.Module):
    def forward(self, batch):
        return {"seg_logits": batch["logits"]}


class Votes(torch.utils.data.Dataset):
    """One point. The sum of its logits favours class 0, as does the first vote, and the sum of its scores class 1."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        one = dict(index=torch.tensor([0]), offset=torch.tensor([1]))
        votes = [[50.0, 0], [0, 3.0], [0, 3.0]]
        return dict(name="a", fragment_list=[one | dict(logits=torch.tensor([vote])) for vote in votes])


def test_softmax_scores_are_summed_and_labels_are_optional(tmp_path):
    cfg = config(tmp_path / "out", data=dict(train=dict(type=Points), test=dict(type=Votes)))
    assert build_tester(cfg, Voter()).test() == {}
    assert np.load(tmp_path / "out/result/a_pred.npy").tolist() == [1]


class ManyVotes(Votes):
    """Fragments too large for a worker's pipe, which torch shares through one open file each."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        rows = torch.arange(20_000)
        logits = torch.nn.functional.one_hot((rows + index) % 2).float()
        fragment = dict(index=rows, logits=logits, offset=torch.tensor([len(rows)]), condition="indoor")
        return dict(name=index, fragment_list=[copy.deepcopy(fragment) for _ in range(40)])


def test_a_cloud_may_have_more_fragments_than_the_process_may_open_files(tmp_path):
    cfg = config(tmp_path / "out", num_worker=1, data=dict(train=dict(type=Points), test=dict(type=ManyVotes)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 60, limits[1]))
    try:
        build_tester(cfg, Voter()).test()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.load(tmp_path / "out/result/1_pred.npy").tolist() == [1, 0] * 10_000


def classify(folder):
    data = dict(num_classes=3, train=dict(type=Points), test=dict(type=Points, size=7))
    trainer = train(folder, data=data, test=dict(type="ClsTester"), batch_size_test=4)
    figures = build_tester(trainer.cfg).test()
    batch = torch.utils.data.default_collate([Points(7)[index] for index in range(7)])
    expected = trainer.module(batch)["cls_logits"].argmax(dim=1).numpy()
    assert np.load(folder / "result/category_pred.npy").tolist() == expected.tolist()
    return figures, expected


def test_the_classification_tester_writes_predictions_in_order(tmp_path):
    figures, predictions = classify(tmp_path / "run")
    assert figures == pytest.approx(reference_figures([predictions], [np.arange(7) % 3]))


def both_testers(folder, root):
    run_tester(folder / "out", root)
    return classify(folder / "classes")


def test_both_testers_count_each_sample_once_on_two_ranks(tmp_path, root):
    for figures, predictions in run_ranks(2, both_testers, tmp_path, root):
        assert figures == pytest.approx(reference_figures([predictions], [np.arange(7) % 3]))
    assert_covers_every_point(tmp_path / "out", root, read_weights(tmp_path / "run"))


@pytest.mark.parametrize("is_ema", [False, True])
def test_the_command_tests_a_run_from_its_own_config(tmp_path, root, is_ema):
    options = ["--options", "weight_ema=True"] if is_ema else []
    assert main(["test", "--config-file", "run/config.py", *options]) == 0
    assert_covers_every_point(tmp_path / "run", root, read_weights(tmp_path / "run", ema=is_ema))


def test_a_fine_tuned_run_is_tested_and_not_its_start(tmp_path, root):
    train(tmp_path / "tuned", **segmentation(root, weight=str(tmp_path / "run"), weight_ema=True))
    assert main(["test", "--config-file", "tuned/config.py"]) == 0
    assert_covers_every_point(tmp_path / "tuned", root, read_weights(tmp_path / "tuned"))


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (dict(test_mode=False, test_cfg=None, transform=collect()), "needs 'segment'"),
        (dict(test_cfg=dict(post_transform=collect())), "no 'index'"),
        (
            dict(transform=[dict(type="Copy"), THIN, dict(type="SphereCrop", point_max=4)]),
            "drops points after the GridSample",
        ),
        (
            dict(test_cfg=dict(voxelize=dict(type="GridSample", grid_size=0.5), post_transform=collect("index"))),
            "No fragment holds 52 of the 60 points of 'scene0'",
        ),
    ],
)
def test_a_setup_that_would_miss_points_is_refused(tmp_path, root, test, message):
    with pytest.raises(ConfigError, match=message):
        run_tester(tmp_path / "out", root, test)


def test_the_default_tester_says_that_it_needs_clouds(tmp_path):
    cfg = config(tmp_path / "out", data=dict(train=dict(type=Points), test=dict(type=Points)))
    with pytest.raises(ConfigError, match="right tester"):
        build_tester(cfg, Voter()).test()


def test_weights_are_needed(tmp_path, root):
    with pytest.raises(ConfigError, match="nothing to test"):
        build_tester(config(tmp_path / "out", **segmentation(root)))


@pytest.mark.gpu
def test_on_cuda_the_predictions_are_the_cpus(tmp_path, root):
    run_tester(tmp_path / "out", root, device="cuda")
    assert_covers_every_point(tmp_path / "out", root, read_weights(tmp_path / "run"))
