"""Writes the small clips and pictures of the examples, as the files that real datasets have."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from pimm.utils.fs.cache import cache_dir, written_once
from pimm.utils.video import encode_mp4

_COLOURS = {"red": (230, 40, 40), "green": (40, 200, 60), "blue": (60, 90, 240), "yellow": (235, 220, 50)}
_DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
_SIZES = {"train": 192, "val": 16}
_CLIP_FRAMES = 6
_CLIP_SIDE = 32
_SQUARE_SIDE = 10
_PIXELS_PER_FRAME = 4


def write_moving_squares() -> str:
    """MP4 clips with prompts such as "a red square moving left". Returns the folder that holds train/ and val/."""
    return str(written_once(cache_dir("examples", "moving-squares-v1"), _write_clips))


def write_coloured_squares() -> str:
    """PNG pictures with prompts such as "a red square". Returns the folder that holds train/ and val/."""
    return str(written_once(cache_dir("examples", "coloured-squares-v1"), _write_pictures))


def _write_clips(root: Path) -> None:
    rng = np.random.RandomState(0)
    # In this order the first four prompts differ in both colour and direction.
    kinds = [(list(_COLOURS)[i % 4], list(_DIRECTIONS)[(i + i // 4) % 4]) for i in range(16)]
    for split, count in _SIZES.items():
        (root / split).mkdir(parents=True)
        for number, (colour, direction) in zip(range(count), itertools.cycle(kinds)):
            file = root / split / f"clip_{number:03d}.mp4"
            file.write_bytes(encode_mp4(_moving_square(rng, colour, direction), fps=6))
            file.with_suffix(".txt").write_text(f"a {colour} square moving {direction}\n", encoding="utf-8")


def _write_pictures(root: Path) -> None:
    rng = np.random.RandomState(0)
    for split, count in _SIZES.items():
        (root / split).mkdir(parents=True)
        for number, colour in zip(range(count), itertools.cycle(_COLOURS)):
            file = root / split / f"picture_{number:03d}.png"
            frames = _moving_square(rng, colour, "right")
            Image.fromarray(frames[rng.randint(len(frames))]).save(file)
            file.with_suffix(".txt").write_text(f"a {colour} square\n", encoding="utf-8")


def _moving_square(rng: np.random.RandomState, colour: str, direction: str) -> np.ndarray:
    step = np.array(_DIRECTIONS[direction]) * _PIXELS_PER_FRAME
    travel = step * (_CLIP_FRAMES - 1)
    start = rng.randint(np.maximum(-travel, 0), _CLIP_SIDE - _SQUARE_SIDE - np.maximum(travel, 0) + 1)
    frames = np.full((_CLIP_FRAMES, _CLIP_SIDE, _CLIP_SIDE, 3), 30, dtype=np.uint8)
    for time, frame in enumerate(frames):
        top, left = start + time * step
        frame[top : top + _SQUARE_SIDE, left : left + _SQUARE_SIDE] = _COLOURS[colour]
    return frames
