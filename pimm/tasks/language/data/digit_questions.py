"""Questions about scikit-learn's handwritten digits, written to tar shards for the example to read."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np

from pimm.datasets.digits import load_digits
from pimm.utils.fs.cache import cache_dir, write_atomically

_VERSION = 1
_SAMPLES_A_SHARD = 1000
_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def _questions(digit: int) -> list[tuple[str, str]]:
    return [
        ("Name it.", _NAMES[digit]),
        ("Even or odd?", "odd" if digit % 2 else "even"),
        ("Is it above four?", "yes" if digit > 4 else "no"),
        ("Which number comes after it?", _NAMES[digit + 1]),
    ]


def write_digit_questions() -> Path:
    """The folder of `train-*.tar` and `val-*.tar`, written into the cache on the first call.

    Each image has four samples, with parts `png` and `json`. No image of the second split is in the first.
    """
    folder = cache_dir("examples", f"digit-questions-v{_VERSION}")
    if not _is_whole(folder):
        for split in ("train", "val"):
            samples = _samples(split)
            for number, start in enumerate(range(0, len(samples), _SAMPLES_A_SHARD)):
                path = folder / f"{split}-{number:03}.tar"
                is_empty = path.exists() and not path.stat().st_size
                write_atomically(path, _archive(samples[start : start + _SAMPLES_A_SHARD]), replace=is_empty)
        write_atomically(folder / "done", b"")
    return folder


def _is_whole(folder: Path) -> bool:
    return (folder / "done").exists() and all(shard.stat().st_size for shard in folder.glob("*.tar"))


def _samples(split: str) -> list[dict[str, bytes]]:
    from PIL import Image

    samples = []
    for index, (pixels, digit) in enumerate(zip(*load_digits(split), strict=True)):
        png = io.BytesIO()
        Image.fromarray((np.asarray(pixels) * (255 / 16)).astype(np.uint8)).save(png, "PNG")
        for number, (question, answer) in enumerate(_questions(int(digit))):
            key = f"{split}{index:04}-{number}"
            text = json.dumps({"question": question, "answer": answer})
            samples.append({f"{key}.png": png.getvalue(), f"{key}.json": text.encode()})
    return samples


def _archive(samples: list[dict[str, bytes]]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in (member for sample in samples for member in sample.items()):
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()
