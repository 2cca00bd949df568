"""The augment functions, and joining."""

import numpy as np
import pytest
import torch

from pimm.datasets.replay import (
    concatenate_batches,
    duplicate_batches,
    duplicate_batches_random,
    generate_multiple_image_batches,
    generate_multiple_video_batches,
)
from pimm.tasks.language.encoders.collator import TokenCollator


def test_image_crops_cover_their_cells_and_keep_masks_aligned():
    images = torch.arange(20 * 30).reshape(1, 1, 20, 30).expand(2, 3, -1, -1)
    batch, starts = {"images": images, "mask": images[:, 0], "name": "a"}, [set(), set()]
    for seed in range(80):
        generator = torch.Generator().manual_seed(seed)
        crops = generate_multiple_image_batches(batch, 2, 1, 11, 10, aligned_keys=["mask"], generator=generator)
        for seen, crop in zip(starts, crops, strict=True):
            assert crop["images"].shape == (2, 3, 11, 10) and torch.equal(crop["mask"], crop["images"][:, 0])
            assert crop["name"] == "a" and crop["images"].untyped_storage() is not images.untyped_storage()
            seen.add(divmod(int(crop["images"][0, 0, 0, 0]), 30))
    assert starts == [{(row, 10) for row in range(5)}, {(row, 10) for row in range(5, 10)}]
    assert batch["images"] is images


def test_video_crops():
    batch = {"clip": torch.arange(9.0).reshape(1, 1, 9, 1, 1).expand(2, 3, 9, 8, 8)}
    crops = generate_multiple_video_batches(batch, 3, 1, 2, 4, 8, 5, key="clip")
    assert [crop["clip"].shape for crop in crops] == [(2, 3, 4, 8, 5)] * 6
    assert [int(crop["clip"].min()) // 2 for crop in crops] == [0, 0, 1, 1, 2, 2]
    for arguments, words in [((1, 1, 1, 10, 8, 8, "clip"), "output_length=10"), ((0, 1, 1, 4, 8, 8, "clip"), "nt=0")]:
        with pytest.raises(ValueError, match=words):
            generate_multiple_video_batches(batch, *arguments)
    with pytest.raises(ValueError, match="no 'video'"):
        generate_multiple_video_batches(batch, 1, 1, 1, 1, 1, 1)


def test_duplicates():
    batch, generator = {"x": torch.ones(2), "names": ["a"]}, torch.Generator().manual_seed(0)
    first, second = duplicate_batches(batch, 2)
    assert first["x"] is not second["x"] and first["names"] is not second["names"]
    counts = [len(duplicate_batches_random(batch, 2.3, generator)) for _ in range(2000)]
    assert set(counts) == {2, 3} and np.mean(counts) == pytest.approx(2.3, abs=0.04)


def batch_of(n):
    return {
        "x": torch.full((n, 2), n),
        "array": np.full(n, n),
        "offset": torch.tensor([1, n], dtype=torch.int32),
        "inner": {"list": [n], "view_offset": np.array([n])},
        "same": "text",
        "differs": f"text {n}",
        "nothing": None,
        "number": n,
    }


def test_joining():
    first, second = concatenate_batches(2, [batch_of(n) for n in (1, 2, 3, 4)])
    assert first["x"][:, 0].tolist() == first["array"].tolist() == [1, 3, 3, 3]
    assert second["offset"].tolist() == [1, 2, 3, 6] and second["offset"].dtype == torch.int32
    assert second["inner"]["list"] == second["number"] == [2, 4] and second["inner"]["view_offset"].tolist() == [2, 6]
    assert (first["same"], first["differs"], first["nothing"]) == ("text", ["text 1", "text 3"], None)
    assert concatenate_batches(3, []) == []
    assert concatenate_batches(2, [{"frame_offset": torch.tensor([7])}] * 2)[0]["frame_offset"].tolist() == [7, 7]
    (pair,) = concatenate_batches(2, [[torch.ones(1), ("a",)], [torch.zeros(2), ("b", "c")]])
    assert pair[0].tolist() == [1, 0, 0] and pair[1] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("n", "batches", "words"),
    [
        (0, [], "n=0"),
        (2, [{}] * 3, "n=2 does not divide"),
        (2, [{"a": {"b": 1}}, {"a": {"c": 1}}], "'a': only some batches have 'b', 'c'"),
        (2, [{"a": torch.ones(1, 2)}, {"a": torch.ones(1, 3)}], r"'a': the shapes \[\(1, 2\), \(1, 3\)\]"),
        (2, [{"a": torch.ones(1)}, {"a": None}], "'a': it is a single value in some"),
    ],
)
def test_what_cannot_be_joined(n, batches, words):
    with pytest.raises(ValueError, match=words):
        concatenate_batches(n, batches)


def test_joined_packs_equal_packs_collated_together():
    collator = TokenCollator(pad_to_multiple_of=2)
    packs = [[collator.prepare({"tokens": range(1, 1 + n)}) for n in lengths] for lengths in ((3, 4), (5,))]
    (joined,) = concatenate_batches(2, [collator.collate_packs([pack]) for pack in packs])
    assert repr(joined) == repr(collator.collate_packs(packs))
