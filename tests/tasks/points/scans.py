"""Small scans at map coordinates, written and read by each format's library."""

import h5py
import laspy
import numpy as np
import pandas
import plyfile
import pyproj

#: The formats whose copy keeps the format.
SUFFIXES = [".ply", ".las", ".laz", ".npz", ".h5", ".pcd", ".csv"]
ORIGIN = np.array([500_000, 5_400_000, 200])
RGB = ("red", "green", "blue")


def scan(size=300, seed=0):
    """Ground (code 2) is dark and low, and roofs (code 6) are bright and high."""
    rng = np.random.default_rng(seed)
    is_roof = rng.random(size) < 0.4
    coord = (rng.random((size, 3)) * (8, 4, 0.2) + is_roof[:, None] * (0, 0, 2)).round(2) + ORIGIN
    color = (rng.integers(20_000, size=(size, 3)) + 40_000 * is_roof[:, None]).astype(np.uint16)
    columns = dict(zip(("x", "y", "z", *RGB), (*coord.T, *color.T), strict=True))
    intensity = rng.integers(65_536, size=size).astype(np.uint16)
    return columns | dict(intensity=intensity, classification=np.where(is_roof, 6, 2).astype(np.uint8))


def stacked(columns, names="xyz"):
    return np.column_stack([columns[name] for name in names])


def without(columns, *names):
    return {name: values for name, values in columns.items() if name not in names}


def rows_of(columns, rows):
    return {name: values[rows] for name, values in columns.items()}


def with_point(columns, **values):
    """With one more point, which is a copy of the first but for `values`."""
    return {
        name: np.append(column, values.get(name, column[0])).astype(column.dtype) for name, column in columns.items()
    }


def las_data(columns, crs=None, scale=0.01, version=None, point_format=None):
    if point_format is None:
        point_format = 3 if "red" in columns else 1
    data = laspy.create(point_format=point_format, file_version=version)
    data.header.offsets = stacked(columns)[0].round() if len(columns["x"]) else ORIGIN
    data.header.scales = np.broadcast_to(scale, 3)
    if crs is not None:
        data.header.add_crs(pyproj.CRS(crs))
    for name, values in columns.items():
        setattr(data, name, values)
    return data


def write_scan(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix = path.suffix.lower()
    if suffix == ".ply":
        vertices = plyfile.PlyElement.describe(np.rec.fromarrays(list(columns.values()), names=list(columns)), "vertex")
        faces = plyfile.PlyElement.describe(np.array([([0, 1, 2],)], dtype=[("vertex_indices", "i4", 3)]), "face")
        plyfile.PlyData([vertices, faces], comments=["a survey"], **options).write(str(path))
    elif suffix in (".las", ".laz"):
        las_data(columns, **options).write(path)
    elif suffix == ".npz":
        with open(path, "wb") as file:
            np.savez(file, **columns)
    elif suffix == ".pcd":
        import pypcd4

        types = [values.dtype.type for values in columns.values()]
        pypcd4.PointCloud.from_points(list(columns.values()), list(columns), types).save(path, **options)
    elif suffix == ".csv":
        pandas.DataFrame(columns).to_csv(path, index=False)
    else:
        with h5py.File(path, "w") as file:
            file.update(columns)
    return path


def write_e57(path, columns):
    """Two stations with half of the points each. The second is turned by a right angle."""
    import pye57

    coord = stacked(columns) - ORIGIN
    half = len(coord) // 2
    turned = coord[half:, [1, 0, 2]] * (1, -1, 1)
    stations = [(slice(half), coord[:half], [1, 0, 0, 0]), (slice(half, None), turned, [0.5**0.5, 0, 0, 0.5**0.5])]
    with pye57.E57(str(path), mode="w") as file:
        for rows, local, rotation in stations:
            data = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), local.T.copy(), strict=True))
            data |= {f"color{name.title()}": (columns[name][rows] // 257).astype(np.uint8) for name in RGB}
            data["intensity"] = (columns["intensity"][rows] / 65535).astype(np.float32)
            file.write_scan_raw(data, rotation=np.array(rotation, float), translation=ORIGIN.astype(float))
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
    if suffix == ".pcd":
        import pypcd4

        table = pypcd4.PointCloud.from_path(path).pc_data
        return {name: table[name] for name in table.dtype.names}
    if suffix == ".csv":
        return {name: values.to_numpy() for name, values in pandas.read_csv(path).items()}
    with h5py.File(path) as file:
        return {name: values[()] for name, values in file.items()}


def forest(columns, rows, seed=0):
    """Round crowns (code 5) on a jittered grid over ground (code 2). `instance` numbers the trees from 1."""
    rng = np.random.default_rng(seed)
    middles = 6 * (np.argwhere(np.ones((columns, rows))) + rng.uniform(0.4, 0.6, (columns * rows, 2)))
    xy = rng.random((120 * columns * rows, 2)) * (6 * columns, 6 * rows)
    distances = np.linalg.norm(xy[:, None] - middles, axis=2)
    is_tree = distances.min(axis=1) < 2
    z = np.where(is_tree, 8 - 1.5 * distances.min(axis=1), 0) + rng.normal(0, 0.02, len(xy))
    coord = dict(zip("xyz", (np.column_stack([xy, z]) + ORIGIN).round(2).T, strict=True))
    instance = np.where(is_tree, distances.argmin(axis=1) + 1, 0).astype(np.int32)
    return coord | dict(classification=np.where(is_tree, 5, 2).astype(np.uint8), instance=instance)
