"""Writes the small rooms of the segmentation examples, as the files that real datasets have."""

from pathlib import Path

import numpy as np

from pimm.tasks.points.data.folders import cached_folder
from pimm.utils.errors import import_extra
from pimm.utils.fs.cache import cache_dir

ROOM_CLASSES = ("floor", "wall", "table", "cabinet", "ball")
_POINTS_PER_SQUARE_METRE = 150


def write_rooms() -> str:
    """Furnished rooms in `DefaultDataset`'s layout, with the splits train, val and test. Returns the `data_root`."""
    return str(cached_folder(cache_dir("examples", "rooms-v1"), _write_rooms))


def write_room_scans(instances: bool = False) -> str:
    """The same kind of rooms as PLY files in train/, val/ and test/, with the field `label`. Returns their folder.

    With `instances`, the field `instance` numbers the furniture from 1.
    """
    name = "room-objects-v1" if instances else "room-scans-v1"
    return str(cached_folder(cache_dir("examples", name), lambda root: _write_room_scans(root, instances)))


def _write_rooms(root: Path) -> None:
    rng = np.random.RandomState(0)
    for split, count in (("train", 48), ("val", 8), ("test", 8)):
        for number in range(count):
            folder = root / split / f"room_{number:02d}"
            folder.mkdir(parents=True)
            for part, values in _room(rng).items():
                np.save(folder / f"{part}.npy", values)


def _write_room_scans(root: Path, instances: bool) -> None:
    plyfile = import_extra("plyfile", "points")
    rng = np.random.RandomState(0)
    for split, count in (("train", 24), ("val", 4), ("test", 2)):
        (root / split).mkdir(parents=True)
        for number in range(count):
            room = _room(rng)
            columns = dict(zip(("x", "y", "z"), room["coord"].T, strict=True))
            columns |= dict(zip(("red", "green", "blue"), room["color"].T, strict=True))
            columns["label"] = room["segment"]
            if instances:
                columns["instance"] = (room["instance"] - 1).clip(min=0)  # The floor and the walls come first.
            vertices = np.rec.fromarrays(list(columns.values()), [(name, data.dtype) for name, data in columns.items()])
            plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")]).write(
                root / split / f"room_{number:02d}.ply"
            )


def _room(rng: np.random.RandomState) -> dict[str, np.ndarray]:
    """Each object has a random colour, so only shape and place tell the classes apart."""
    size = np.array([*rng.uniform(3, 4, 2), 2.0])
    coord, normal = _box(rng, np.zeros(3), size)
    floor = normal[:, 2] < 0
    walls = normal[:, 2] == 0
    objects = [("floor", coord[floor], -normal[floor]), ("wall", coord[walls], -normal[walls])]
    spots = rng.permutation([(0.28, 0.28), (0.28, 0.72), (0.72, 0.28), (0.72, 0.72)]) * size[:2]
    for kind, spot in zip(("table", "cabinet", "ball", rng.choice(ROOM_CLASSES[2:])), spots, strict=True):
        coord, normal = _furniture(rng, kind)
        objects.append((kind, coord + (*spot, 0), normal))
    kinds, coords, normals = zip(*objects, strict=True)
    instance = np.repeat(np.arange(len(objects)), [len(points) for points in coords])
    segment = np.array([ROOM_CLASSES.index(kind) for kind in kinds])[instance]
    color = rng.uniform(30, 225, (len(objects), 3))[instance] + rng.normal(0, 8, (len(instance), 3))
    return {
        "coord": (np.concatenate(coords) + rng.normal(0, 0.004, color.shape)).astype(np.float32),
        "color": color.clip(0, 255).astype(np.uint8),
        "normal": np.concatenate(normals).astype(np.float32),
        "segment": np.where(rng.random_sample(len(segment)) < 0.02, -1, segment).astype(np.int16),
        "instance": instance.astype(np.int16),
    }


def _furniture(rng: np.random.RandomState, kind: str) -> tuple[np.ndarray, np.ndarray]:
    half = rng.uniform(0.25, 0.45, 2)
    if kind == "ball":
        normal = rng.normal(size=(int(4 * np.pi * half[0] ** 2 * _POINTS_PER_SQUARE_METRE), 3))
        normal /= np.linalg.norm(normal, axis=1, keepdims=True)
        return half[0] * (normal + (0, 0, 1)), normal
    if kind == "cabinet":
        return _box(rng, np.array([*-half, 0.05]), np.array([*half, rng.uniform(1.1, 1.7)]))
    top = rng.uniform(0.65, 0.85)
    parts = [_box(rng, np.array([*-half - 0.1, top - 0.05]), np.array([*half + 0.1, top]))]
    for corner in half * np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)]):
        parts.append(_box(rng, np.array([*corner - 0.03, 0.02]), np.array([*corner + 0.03, top])))
    return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])


def _box(rng: np.random.RandomState, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points spread evenly over a box's surface, and their outward normals."""
    areas = np.prod(high - low) / (high - low)
    count = int(2 * areas.sum() * _POINTS_PER_SQUARE_METRE)
    axis = rng.choice(3, count, p=areas / areas.sum())
    side = rng.randint(2, size=count)
    unit = rng.random_sample((count, 3))
    unit[np.arange(count), axis] = side
    return low + unit * (high - low), np.eye(3)[axis] * (2 * side[:, None] - 1)
