"""Overlapping windows, and the blending of their scores."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pimm.tasks.points.data.tiles import cut_tiles
from pimm.tasks.points.overlap import OVERLAP, Blender, Windows


def blended(coord, tile_points, score, overlap=OVERLAP):
    windows = Windows(coord, cut_tiles(coord, tile_points, None), overlap)
    blender = Blender(windows)
    result = np.full((len(coord), 2), np.nan)
    for number in range(len(windows)):
        window = windows[number]
        for rows, probabilities in blender.add(number, window, score(window.rows)):
            assert np.isnan(result[rows]).all()
            result[rows] = probabilities
    return result


@given(st.integers(1, 300), st.integers(1, 60), st.integers(1, 40))
def test_scores_that_need_no_context_come_back_unchanged(size, tile_points, distinct):
    rng = np.random.default_rng(size)
    coord = rng.integers(distinct, size=(size, 3)) / 2
    scores = rng.dirichlet([1, 1], size)
    assert np.allclose(blended(coord, tile_points, lambda rows: scores[rows]), scores, atol=1e-5)


def test_windows_that_disagree_leave_no_step_at_their_border():
    coord = np.argwhere(np.ones((200, 100, 1))).astype(float)

    def score(rows):
        is_right = coord[rows, 0].mean() > 100
        return np.tile([1.0 - is_right, is_right], (len(rows), 1))

    def largest_step(overlap):
        return np.abs(np.diff(blended(coord, 10_000, score, overlap)[:, 1].reshape(200, 100)[:, 50])).max()

    assert largest_step(0) == 1 and largest_step(OVERLAP) < 0.06
