"""Transforms that move points. Angles are in units of π, and rotations and flips turn `normal` too."""

from collections.abc import Sequence

import numpy as np

from pimm.datasets.builder import TRANSFORMS
from pimm.tasks.points.transforms.points import (
    Sample,
    as_names,
    as_tensor,
    bounds,
    chance,
    checked_axes,
    checked_numbers,
    checked_share,
    floats,
    gaussian,
    move,
    per_column,
)
from pimm.utils.errors import ConfigError

# The two axes that a right-handed rotation about each axis mixes: the first turns towards the second.
_PLANES = {"x": (1, 2), "y": (2, 0), "z": (0, 1)}


@TRANSFORMS.register_module()
class CenterShift:
    """Moves the x-y middle of the bounding box to 0, and with `apply_z` its floor too.

    With `axes`, such as ("x", "y", "z"), it centres the box on just those, and `apply_z` has no effect.
    """

    def __init__(self, apply_z: bool = True, axes: Sequence[str] | None = None) -> None:
        self.apply_z = apply_z
        self.axes = None if axes is None else checked_axes(axes)

    def __call__(self, sample: Sample) -> Sample:
        if "coord" in sample:
            low, high = bounds(floats(sample["coord"]))
            origin = (low + high) / 2
            if self.axes is None:
                origin[2:] = low[2:] if self.apply_z else 0
            else:
                origin *= np.isin(np.arange(len(origin)), self.axes)
            move(sample, lambda points: per_column(np.subtract, points, origin))
        return sample


@TRANSFORMS.register_module()
class RobustCenterShift:
    """`CenterShift` for raw scans, where a few points must not decide the origin.

    Args:
        quantile: The share of the points at each end of an axis that the box leaves out. Its floor becomes z = 0.
    """

    def __init__(self, quantile: float = 0.02) -> None:
        if not 0 <= quantile < 0.5:
            raise ConfigError(f"quantile={quantile} must be at least 0 and below 0.5.")
        self.quantile = quantile

    def __call__(self, sample: Sample) -> Sample:
        if "coord" in sample:
            columns = np.ascontiguousarray(floats(sample["coord"]).T)
            low, high = np.quantile(columns, [self.quantile, 1 - self.quantile], axis=1)
            origin = (low + high) / 2
            origin[2:] = low[2:]
            move(sample, lambda points: per_column(np.subtract, points, origin))
        return sample


@TRANSFORMS.register_module()
class NormalizeCoord:
    """Subtracts `center` and divides by `scale`. By default it centres on the mean, and scales into the unit ball."""

    def __init__(self, center: Sequence[float] | None = None, scale: float | None = None) -> None:
        if scale is not None and scale <= 0:
            raise ConfigError(f"scale={scale} must be above 0, or None.")
        self.center = None if center is None else checked_numbers("center", center, (3,), "[x, y, z] or None")
        self.scale = scale

    def __call__(self, sample: Sample) -> Sample:
        if "coord" in sample:
            center = np.mean(sample["coord"], axis=0, dtype=np.float64) if self.center is None else self.center
            coord = move(sample, lambda points: per_column(np.subtract, points, center))["coord"]
            scale = self.scale or np.sqrt(np.einsum("ij,ij->i", coord, coord).max()) or 1
            move(sample, lambda points: points / scale)
        return sample


@TRANSFORMS.register_module()
class PointClip:
    """Clamps `coord` to the box `point_cloud_range`: three minima and then three maxima."""

    def __init__(self, point_cloud_range: Sequence[float] = (-80, -80, -3, 80, 80, 1)) -> None:
        form = "three minima and then three maxima"
        self.low, self.high = checked_numbers("point_cloud_range", point_cloud_range, (6,), form).reshape(2, 3)
        if (self.low > self.high).any():
            raise ConfigError(f"point_cloud_range={point_cloud_range!r} must be {form}.")

    def __call__(self, sample: Sample) -> Sample:
        if "coord" in sample:
            sample["coord"] = per_column(np.minimum, per_column(np.maximum, sample["coord"], self.low), self.high)
        return sample


@TRANSFORMS.register_module()
class RandomShift:
    """Adds one uniform offset per axis, from the three ranges in `shift`."""

    def __init__(self, shift: Sequence[Sequence[float]] = ((-0.2, 0.2), (-0.2, 0.2), (0, 0))) -> None:
        self.shift = checked_numbers("shift", shift, (3, 2), "a (low, high) pair for each of three axes")

    def __call__(self, sample: Sample) -> Sample:
        if "coord" in sample:
            shift = np.random.uniform(*self.shift.T)
            move(sample, lambda points: per_column(np.add, points, shift))
        return sample


@TRANSFORMS.register_module()
class RandomScale:
    """Multiplies by one uniform factor in the range `scale`, or with `anisotropic` by one per axis."""

    def __init__(self, scale: Sequence[float] | None = (0.95, 1.05), anisotropic: bool = False) -> None:
        self.scale = checked_numbers("scale", (0.95, 1.05) if scale is None else scale, (2,), "[low, high]")
        self.anisotropic = anisotropic

    def __call__(self, sample: Sample) -> Sample:
        if "coord" in sample:
            count = sample["coord"].shape[1] if self.anisotropic else 1
            factors = np.random.uniform(self.scale[0], self.scale[1], count)
            move(sample, lambda points: per_column(np.multiply, points, factors))
        return sample


@TRANSFORMS.register_module()
class RandomFlip:
    """Negates each of `axes` with chance `p`."""

    def __init__(self, p: float = 0.5, axes: Sequence[str] = ("x", "y")) -> None:
        self.axes = checked_axes(axes)
        self.p = checked_share("p", p)

    def __call__(self, sample: Sample) -> Sample:
        axes = [axis for axis in self.axes if chance(self.p)]

        def flip(vectors: np.ndarray) -> np.ndarray:
            vectors = floats(vectors).copy()
            for axis in axes:
                vectors[:, axis] *= -1
            return vectors

        if axes and "coord" in sample:
            move(sample, flip)
        if axes and "normal" in sample:
            sample["normal"] = flip(sample["normal"])
        return sample


@TRANSFORMS.register_module()
class RandomJitter:
    """With chance `p`, adds Gaussian noise of deviation `sigma`, clipped to ±`clip`, to each of `keys`."""

    def __init__(
        self, sigma: float = 0.01, clip: float = 0.05, keys: str | Sequence[str] = ("coord",), p: float = 1.0
    ) -> None:
        if sigma < 0 or clip <= 0:
            raise ConfigError(f"sigma={sigma} must be at least 0, and clip={clip} above 0.")
        self.sigma = sigma
        self.clip = clip
        self.keys = as_names(keys)
        self.p = checked_share("p", p)

    def _jittered(self, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return values + noise

    def __call__(self, sample: Sample) -> Sample:
        if self.p < 1 and not chance(self.p):
            return sample
        for key in self.keys:
            if key in sample:
                noise = gaussian(sample[key].shape)
                noise *= self.sigma
                sample[key] = self._jittered(floats(sample[key]), noise.clip(-self.clip, self.clip, out=noise))
        return sample


@TRANSFORMS.register_module()
class MultiplicativeRandomJitter(RandomJitter):
    """With chance `p`, multiplies each of `keys` by 1 plus Gaussian noise of deviation `sigma`, clipped to ±`clip`."""

    def __init__(
        self, sigma: float = 0.05, clip: float = 0.05, keys: str | Sequence[str] = ("energy",), p: float = 0.5
    ) -> None:
        super().__init__(sigma, clip, keys, p)

    def _jittered(self, values: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return values * (1 + noise)


class _Rotation:
    """The rotation is right-handed about `axis`, through `center` or else the middle of the bounding box.

    It has the chance `p`, or 1 with `always_apply`.
    """

    def __init__(self, center: Sequence[float] | None, axis: str, always_apply: bool, p: float) -> None:
        if axis not in _PLANES:
            raise ConfigError(f"axis={axis!r} must be 'x', 'y' or 'z'.")
        self.center = None if center is None else checked_numbers("center", center, (3,), "[x, y, z] or None")
        self.axis = axis
        self.p = 1.0 if always_apply else checked_share("p", p)

    def _draw_angle(self) -> float:
        raise NotImplementedError

    def __call__(self, sample: Sample) -> Sample:
        if not chance(self.p):
            return sample
        angle = self._draw_angle() * np.pi
        first, second = _PLANES[self.axis]
        matrix = np.eye(3)
        matrix[first, first] = matrix[second, second] = np.cos(angle)
        matrix[second, first], matrix[first, second] = np.sin(angle), -np.sin(angle)
        if "coord" in sample:
            center = np.mean(bounds(sample["coord"]), axis=0) if self.center is None else self.center
            move(sample, lambda points: _turn(per_column(np.subtract, points, center), matrix))
            move(sample, lambda points: per_column(np.add, points, center))
        if "normal" in sample:
            sample["normal"] = _turn(floats(sample["normal"]), matrix)
        return sample


def _turn(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    # Through torch, which loading holds to one thread. NumPy's BLAS would start a pool in every worker.
    return (as_tensor(vectors) @ as_tensor(matrix.T.astype(vectors.dtype))).numpy()


@TRANSFORMS.register_module()
class RandomRotate(_Rotation):
    """Rotates by a uniform angle in the range `angle`."""

    def __init__(
        self,
        angle: Sequence[float] | None = (-1, 1),
        center: Sequence[float] | None = None,
        axis: str = "z",
        always_apply: bool = False,
        p: float = 0.5,
    ) -> None:
        super().__init__(center, axis, always_apply, p)
        self.angle = checked_numbers("angle", (-1, 1) if angle is None else angle, (2,), "[low, high] in units of π")

    def _draw_angle(self) -> float:
        return np.random.uniform(self.angle[0], self.angle[1])


@TRANSFORMS.register_module()
class RandomRotateTargetAngle(_Rotation):
    """Rotates by one of the angles that `angle` lists."""

    def __init__(
        self,
        angle: Sequence[float] = (0.5, 1, 1.5),
        center: Sequence[float] | None = None,
        axis: str = "z",
        always_apply: bool = False,
        p: float = 0.75,
    ) -> None:
        super().__init__(center, axis, always_apply, p)
        self.angle = checked_numbers("angle", angle, (None,), "a list of angles in units of π")

    def _draw_angle(self) -> float:
        return np.random.choice(self.angle)
