"""Small clouds in folders of .npy files, and a segmentation run on them."""

import numpy as np
import torch
from torch import nn

NAMES = ["low", "middle", "high"]


def write_clouds(root, **counts):
    """Clouds of different sizes, whose class follows the height. Every seventh point is unlabelled."""
    for split, count in (dict(train=4, val=5, test=3) | counts).items():
        for number in range(count):
            rng = np.random.default_rng([number, *split.encode()])
            coord = rng.random((60 + 13 * number, 3)).astype(np.float32)
            segment = np.where(np.arange(len(coord)) % 7, (coord[:, 2] * 3).astype(int), -1)
            folder = root / split / f"scene{number}"
            folder.mkdir(parents=True)
            parts = dict(coord=coord, segment=segment, instance=segment, color=rng.integers(256, size=coord.shape))
            for part, values in parts.items():
                np.save(folder / f"{part}.npy", values)
    return root


def write_events(root, revision):
    """Four events a split in PILArNet's layout, each with three clusters of 21 points or more."""
    import h5py

    rng = np.random.default_rng(0)
    clusters = np.array([[0, 0, -1, -1, 4, -1], [0, 1, 9, 3, 0, 1], [0, 2, 5, 3, 1, 2]])[
        :, : 5 if revision == "v1" else 6
    ]
    extra = np.array([[0, 0, 0, 0, 0, 0], [0, 1.5, 5, 7, 9, 1], [0, 2.5, -1, -1, -1, 0]])[
        :, : 6 if revision == "v3" else 5
    ]
    for split in ("train", "val", "test"):
        (root / f"generic_{split}").mkdir(parents=True)
        with h5py.File(root / f"generic_{split}/a.h5", "w") as file:
            for event, size in enumerate(range(21, 25)):
                clusters[:, 0] = size
                points = rng.random((3 * size, 8)) * (12, 12, 12, 1, 0, 0, 0, 0) + (380, 380, 380, 0, 0, 0, 0, 0)
                for name, table in dict(point=points, cluster=clusters, cluster_extra=extra).items():
                    file.require_dataset(name, (4,), h5py.vlen_dtype("f4"))[event] = table.ravel()


def read_clouds(root, split):
    """{name: (coord, segment)}."""
    folders = sorted((root / split).iterdir())
    return {folder.name: (np.load(folder / "coord.npy"), np.load(folder / "segment.npy")) for folder in folders}


class Pointwise(nn.Module):
    """Its logits depend on the point alone, so that any grouping of the points must give one result."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, batch):
        return self.layer(4 * (batch["feat"] - 0.5))


def predict(state, coord):
    """What `Pointwise` under a head says with the weights `state`."""
    logits = 4 * (torch.from_numpy(coord) - 0.5) @ state["backbone.layer.weight"].T + state["backbone.layer.bias"]
    return logits.argmax(dim=1).numpy()


def reference_figures(predictions, labels):
    """mIoU, mAcc and allAcc by scikit-learn."""
    from sklearn import metrics

    prediction, label = np.concatenate(predictions), np.concatenate(labels)
    pair = label[label >= 0], prediction[label >= 0]
    return dict(
        mIoU=metrics.jaccard_score(*pair, average="macro"),
        mAcc=metrics.recall_score(*pair, average="macro"),
        allAcc=metrics.accuracy_score(*pair),
    )


def collect(*keys):
    return [dict(type="ToTensor"), dict(type="Collect", keys=("coord", *keys), feat_keys=("coord",))]


def segmentation(root, val=None, test=None, **changes):
    """The changes to `tests.support.config` for two rounds of two steps. `val` and `test` change those datasets."""
    stages = dict(voxelize=dict(type="GridSample", grid_size=0.4, mode="test"), post_transform=collect("index"))
    source = dict(type="DefaultDataset", data_root=str(root))
    data = dict(
        num_classes=3,
        names=NAMES,
        train=dict(source, split="train", transform=collect("segment")),
        val=dict(source, split="val", transform=collect("segment")) | (val or {}),
        test=dict(source, split="test", test_mode=True, test_cfg=stages) | (test or {}),
    )
    model = dict(type="DefaultSegmentor", backbone=dict(type=Pointwise), criteria=[dict(type="CrossEntropyLoss")])
    return dict(model=model, data=data, batch_size=2) | changes
