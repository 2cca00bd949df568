"""Looks through a folder of scans, so that a config can fit itself to them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pimm.evaluation.trained import records_of
from pimm.tasks.points.data.fields import Fields
from pimm.tasks.points.data.formats.las import ASPRS_NAMES, ASPRS_UNLABELLED
from pimm.tasks.points.data.holdout import Areas, choose_areas, with_gaps
from pimm.tasks.points.data.listing import find_splits, list_split
from pimm.tasks.points.data.record import SCANS, TRAINING, Range, Record
from pimm.tasks.points.data.summary import VOXEL_SPACINGS, Summary, record_of, require_key, summarize_files
from pimm.utils.errors import ConfigError

#: A rare class weighs at most this many times as much as the commonest.
_HEAVIEST_CLASS = 10
_PRETRAINING_ONLY = ("enc_mode", "mask_token", "traceable")

Summaries = dict[str, Summary]
#: The arguments of `PointCloudFiles` that choose its scans and areas.
Selection = dict[str, Any]


class InstanceSize(NamedTuple):
    """In voxels."""

    width: float
    voxels: int


@dataclass(frozen=True)
class Survey:
    """What a config needs to know of its scans."""

    #: The label codes that occur, in ascending order, and how many training points have each.
    codes: list[int]
    counts: dict[int, int]
    #: The class of each code, or -1 for one that is not trained on.
    label_map: dict[int, int]
    #: The name of each code that has one.
    code_names: dict[int, str]
    #: The features, with their numbers of columns, and the usual range of those that have no fixed scale.
    features: dict[str, int]
    ranges: dict[str, Range]
    #: The usual distance from a point to its nearest neighbour, and a voxel's side to suit it.
    spacing: float
    grid_size: float
    #: For `PointCloudFiles`: its `record`, and the arguments that select each split.
    #: Where nothing is held out, `val` is None and `test` selects no points.
    record: dict[str, Any]
    train: dict[str, Any]
    val: dict[str, Any] | None
    test: dict[str, Any]
    #: The arguments of the backbone of the run that `weight` names.
    backbone: dict[str, Any]
    #: The codes in which most points belong to an instance, and the usual instance. None if there are no ids.
    instance_codes: list[int]
    instance: InstanceSize | None

    def num_classes(self, label_map: Mapping[int, int]) -> int:
        """How many classes `label_map` has. Fewer than two are refused."""
        count = max(label_map.values(), default=-1) + 1
        if count >= 2:
            return count
        advice = "Name the field with the labels, as in fields=dict(segment='class_id')."
        if 1 in self.codes and label_map.get(1) == -1:
            advice = "To learn LAS code 1, unclassified, as a class, set ignored_codes=[0]."
        classes = [code for code, label in label_map.items() if label >= 0]
        raise ConfigError(f"Of the scans' codes {self.codes}, {classes} are classes, and training needs two. {advice}")

    def names(self, label_map: Mapping[int, int]) -> list[str]:
        """A name for each class of `label_map`, made of its codes' names."""
        names = []
        for label in range(self.num_classes(label_map)):
            codes = [code for code in label_map if label_map[code] == label]
            parts = dict.fromkeys(self.code_names.get(code, f"label {code}") for code in codes)
            names.append(" + ".join(parts) or f"class {label}")
        return names

    def with_decoder(self, encoder: Mapping[str, Any]) -> dict[str, Any]:
        """The backbone of the run that `weight` names, or else `encoder`. If it has no decoder, one mirrors it."""
        backbone = {**encoder, **self.backbone}
        mirrored = {f"dec_{name}": backbone[f"enc_{name}"][:-1] for name in ("channels", "num_head", "patch_size")}
        return {"dec_depths": (1,) * len(backbone["stride"]), **mirrored, **backbone}

    def background(self, label_map: Mapping[int, int]) -> list[int]:
        """The classes that have no instances, and -1."""
        if self.instance is None:
            raise ConfigError(
                "No scan has instance ids above 0. Name their field, as in fields=dict(instance='treeID')."
            )
        objects = {label_map.get(code, -1) for code in self.instance_codes} - {-1}
        if not objects:
            raise ConfigError(
                f"Most points with an instance id have the codes {self.instance_codes}, which are no classes. "
                "Set ignored_codes without them, or use the ids alone with fields=dict(instance=..., segment=None)."
            )
        return sorted({-1, *label_map.values()} - objects)

    def class_weights(self, label_map: Mapping[int, int]) -> list[float]:
        """For the loss: one over the square root of each class's share, relative to the commonest class's."""
        counts = np.zeros(self.num_classes(label_map))
        for code, label in label_map.items():
            if label >= 0:
                counts[label] += self.counts.get(code, 0)
        weights = np.sqrt(counts.max() / counts.clip(min=1)).clip(1, _HEAVIEST_CLASS)
        return weights.round(2).tolist()


def survey(
    data_root: str,
    splits: Sequence[str] | None = None,
    fields: Fields | None = None,
    *,
    unit: str | None = None,
    ignored_codes: Collection[int] | None = None,
    holdout: float = 0.0,
    weight: str | None = None,
    labelled: bool = True,
    instances: bool = False,
) -> Survey:
    """Read each scan once, or its summary in the cache, and choose the classes, features and voxel size.

    Args:
        splits: The folders for training, validation and testing. By default train/, val/ and test/ where they exist.
        fields: As for `PointCloudFiles`. Every further key becomes a feature.
        unit: As for `PointCloudFiles`.
        ignored_codes: The codes not to train on. By default 0 and 1 for LAS files. -1 is never trained on.
        holdout: Without a folder for validation, the share of the training points to set aside as whole areas.
        weight: If it is a run or an export, the classes, features, scales and voxel size are the ones that it has.
        labelled: False for scans whose labels are not used.
        instances: True where objects are to be found. A code that holds them is then not ignored by default.
    """
    if not 0 <= holdout < 1:
        raise ConfigError(f"holdout={holdout} must be at least 0 and below 1.")
    fields = fields or {}
    folders = _split_folders(data_root, splits)
    found = {}
    for split, folder in folders.items():
        needs_labels = labelled and split != "test"
        found[split] = _summarize_split(data_root, folder, fields, unit, needs_labels)
    _check_no_copies(found)
    earlier = {} if weight is None else records_of(weight)
    settings = earlier.get(TRAINING, {})
    record = _record_for(found, earlier)

    training = list(found["train"].values())
    counts = _code_counts(training)
    instance_codes = _instance_codes(training, counts)
    codes, is_asprs = _codes_in(found)
    label_map = {}
    if labelled:
        unlabelled = set(ASPRS_UNLABELLED if is_asprs else ())
        if instances:  # In a forest plot often only the ground is classified, and the trees have code 1.
            unlabelled -= set(instance_codes)
        label_map = _label_map(codes, ignored_codes, sorted(unlabelled), dict(settings.get("label_map", ())))

    selections: dict[str, Selection] = {split: {"split": folder} for split, folder in folders.items()}
    if "val" not in folders and holdout:
        inside, outside = _held_out_areas(found["train"], record, label_map, holdout, settings)
        selections["val"] = {"split": folders["train"], "inside": inside}
        selections["train"]["outside"] = outside

    return Survey(
        codes=codes,
        counts=counts,
        label_map=label_map,
        code_names=_usual_names(fields, is_asprs) | _earlier_names(settings),
        features=_features(record, settings),
        ranges=record.ranges,
        spacing=record.spacing,
        grid_size=_grid_size(record, settings),
        record=record.to_dict(),
        train=selections["train"],
        val=selections.get("val"),
        test=_test_selection(selections),
        backbone=_earlier_backbone(settings),
        instance_codes=instance_codes,
        instance=_instance_size(training),
    )


def _split_folders(data_root: str, splits: Sequence[str] | None) -> dict[str, str]:
    if splits is None:
        return find_splits(data_root)
    return dict(zip(("train", "val", "test"), splits, strict=False))


def _code_counts(summaries: Sequence[Summary]) -> dict[int, int]:
    counts = Counter[int]()
    for summary in summaries:
        counts += Counter(summary.code_counts())
    return dict(counts)


def _codes_in(found: Mapping[str, Summaries]) -> tuple[list[int], bool]:
    """The label codes of all splits, and whether any file has those of ASPRS."""
    codes: set[int] = set()
    is_asprs = False
    for summaries in found.values():
        for summary in summaries.values():
            codes.update(summary.codes or ())
            is_asprs |= summary.has_asprs_codes
    return sorted(codes), is_asprs


def _features(record: Record, earlier: Mapping[str, Any]) -> dict[str, int]:
    """The features that an earlier run used, in its order, or else all that the scans have."""
    used = [key for key in earlier.get("features") or () if key in record.features]
    if not used:
        return record.features
    return {key: record.features[key] for key in used}


def _grid_size(record: Record, earlier: Mapping[str, Any]) -> float:
    if earlier.get("grid_size"):
        return earlier["grid_size"]
    if record.spacing == 0:
        return 1.0
    return float(f"{VOXEL_SPACINGS * record.spacing:.2g}")


def _test_selection(selections: Mapping[str, Selection]) -> Selection:
    """The test split, else the held-out scans, else no point at all."""
    for split in ("test", "val"):
        if split in selections:
            return selections[split]
    return {"split": selections["train"]["split"], "inside": {}}


def _record_for(found: Mapping[str, Summaries], earlier: Mapping[str, Any]) -> Record:
    if SCANS in earlier:
        return Record.from_dict(earlier[SCANS])
    return record_of([*found["train"].values(), *found.get("val", {}).values()])


def _earlier_backbone(settings: Mapping[str, Any]) -> dict[str, Any]:
    backbone = settings.get("backbone") or {}
    return {key: value for key, value in backbone.items() if key not in _PRETRAINING_ONLY}


def _summarize_split(data_root: str, folder: str, fields: Fields, unit: str | None, needs_labels: bool) -> Summaries:
    """Of the files that the dataset will use."""
    files = list_split(data_root, folder).clouds
    summaries = summarize_files(files, fields, unit, drop_strays=True)
    if needs_labels:
        require_key("segment", files, summaries, fields)
    usable = {
        name: summary
        for name, summary in summaries.items()
        if summary.size and (summary.codes is not None or not needs_labels)
    }
    if not usable:
        raise ConfigError(f"The scans in {data_root} (split {folder!r}) have no points.")
    return usable


def _check_no_copies(found: Mapping[str, Summaries]) -> None:
    trained = {(summary.size, summary.checksum): name for name, summary in found["train"].items()}
    for split in found.keys() - {"train"}:
        for name, summary in found[split].items():
            if original := trained.get((summary.size, summary.checksum)):
                raise ConfigError(
                    f"{name} holds the same points as {original}, so its score would be one on training data. "
                    "Remove one of them. Without val/, areas of the training scans are held out."
                )


def _label_map(
    codes: Sequence[int], ignored_codes: Collection[int] | None, unlabelled: list[int], earlier: Mapping[int, int]
) -> dict[int, int]:
    """An earlier run's classes are kept as they are. The dataset refuses a code that they lack."""
    if earlier:
        ignored = dict.fromkeys(ignored_codes or (), -1)
        return dict.fromkeys(unlabelled, -1) | dict(earlier) | ignored
    if ignored_codes is None:
        ignored_codes = unlabelled
    classes = [code for code in codes if code != -1 and code not in ignored_codes]
    return {code: label for label, code in enumerate(classes)} | dict.fromkeys([*ignored_codes, -1], -1)


def _usual_names(fields: Fields, is_asprs: bool) -> dict[int, str]:
    if "segment" in fields and fields["segment"] is None:
        return {0: "background", 1: "object"}
    return ASPRS_NAMES if is_asprs else {}


def _earlier_names(settings: Mapping[str, Any]) -> dict[int, str]:
    names = settings.get("names") or ()
    return {code: names[label] for code, label in settings.get("label_map", ()) if 0 <= label < len(names)}


def _held_out_areas(
    training: Summaries, record: Record, label_map: Mapping[int, int], share: float, earlier: Mapping[str, Any]
) -> tuple[Areas, Areas]:
    """The areas to validate on, and the same with the gaps that training keeps from them.

    On the scans of an earlier labelled run they are that run's, since it has trained on all others.
    """
    scans = {name: summary.in_unit(record.unit) for name, summary in training.items()}
    areas = earlier["held_out"] if earlier.get("label_map") else None
    if not areas or not areas.keys() <= scans.keys():
        classes = [code for code, label in label_map.items() if label >= 0]
        areas = choose_areas(scans, classes, share)
    return areas, with_gaps(areas, scans, record.spacing)


def _instance_codes(summaries: Sequence[Summary], counts: Mapping[int, int]) -> list[int]:
    in_instances = Counter[int]()
    for summary in summaries:
        in_instances.update(dict(zip(summary.codes or (), summary.instance_counts, strict=True)))
    return sorted(code for code, count in in_instances.items() if 2 * count > counts.get(code, 0))


def _instance_size(summaries: Sequence[Summary]) -> InstanceSize | None:
    sizes = [summary.instance_size for summary in summaries if summary.instance_size is not None]
    if not sizes:
        return None
    width, voxels = np.median(sizes, axis=0).tolist()
    return InstanceSize(width, int(voxels))
