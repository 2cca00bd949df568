"""Small scans at map coordinates, written and read by each format's own library."""

import h5py
import laspy
import numpy as np
import plyfile

SUFFIXES = [".ply", ".las", ".laz", ".npz", ".h5"]
ORIGIN = np.array([500_000, 5_400_000, 200])


def scan(size=300, seed=0):
    """Ground (code 2) is dark and low, and roofs (code 6) are bright and high."""
    rng = np.random.default_rng(seed)
    is_roof = rng.random(size) < 0.4
    coord = (rng.random((size, 3)) * (8, 4, 0.2) + is_roof[:, None] * (0, 0, 2)).round(2) + ORIGIN
    color = (rng.integers(20_000, size=(size, 3)) + 40_000 * is_roof[:, None]).astype(np.uint16)
    columns = dict(zip(("x", "y", "z", "red", "green", "blue"), (*coord.T, *color.T), strict=True))
    intensity = rng.integers(65_536, size=size).astype(np.uint16)
    return columns | dict(intensity=intensity, classification=np.where(is_roof, 6, 2).astype(np.uint8))


def write_scan(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix = path.suffix.lower()
    if suffix == ".ply":
        vertices = plyfile.PlyElement.describe(np.rec.fromarrays(list(columns.values()), names=list(columns)), "vertex")
        faces = plyfile.PlyElement.describe(np.array([([0, 1, 2],)], dtype=[("vertex_indices", "i4", 3)]), "face")
        plyfile.PlyData([vertices, faces], comments=["a survey"], **options).write(str(path))
    elif suffix in (".las", ".laz"):
        data = laspy.create(point_format=3 if "red" in columns else 1)
        data.header.offsets, data.header.scales = ORIGIN, [0.01] * 3
        for name, values in columns.items():
            setattr(data, name, values)
        data.write(path)
    elif suffix == ".npz":
        with open(path, "wb") as file:
            np.savez(file, **columns)
    else:
        with h5py.File(path, "w") as file:
            file.update(columns)
    return path


def read_scan(path):
    suffix = path.suffix.lower()
    if suffix == ".ply":
        vertices = plyfile.PlyData.read(str(path))["vertex"].data
        return {name: vertices[name] for name in vertices.dtype.names}
    if suffix in (".las", ".laz"):
        data = laspy.read(path)
        return {name: np.array(data[name]) for name in ("x", "y", "z", *data.point_format.dimension_names)}
    if suffix == ".npz":
        return dict(np.load(path))
    with h5py.File(path) as file:
        return {name: values[()] for name, values in file.items()}
