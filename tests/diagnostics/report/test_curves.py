import json
import random
from pathlib import Path

import numpy as np
import pytest

from pimm.diagnostics.report import curves
from pimm.diagnostics.report.curves import read_metrics

CLEAN = b'{"step": 1, "loss": 2.5}\n{"step": 2, "loss": null, "val": 1}\n{"step": 3, "loss": 0.5}\n'


def read(data):
    Path("metrics.jsonl").write_bytes(data)
    return read_metrics(Path("metrics.jsonl"))


def summary(metrics):
    return {tag: (c.last, c.lowest, c.highest, c.nonfinite, c.first_nonfinite) for tag, c in metrics.curves.items()}


def test_a_short_curve_stays_as_it_was_logged():
    metrics = read(CLEAN)
    assert summary(metrics) == {"loss": ((3, 0.5), (3, 0.5), (1, 2.5), 1, 2), "val": ((2, 1), (2, 1), (2, 1), 0, None)}
    np.testing.assert_array_equal(metrics.curves["loss"].buckets(10).mean, [2.5, np.nan, 0.5])


def test_merged_buckets_equal_those_of_the_whole_curve_and_keep_a_lone_spike(monkeypatch):
    monkeypatch.setattr(curves, "_CHUNK_BYTES", 10_000)
    values = np.random.default_rng(0).random(20_000)
    values[[777, 15_000]], values[9000:9300] = (50, -3), np.nan
    rows = ({"step": at + 1, "loss": value} | {"rare": at} for at, value in enumerate(values.tolist()))
    lines = (json.dumps(row if row["step"] % 1000 == 0 else dict(list(row.items())[:2])) + "\n" for row in rows)
    metrics = read("".join(lines).replace("NaN", "null").encode())
    assert summary(metrics)["loss"] == ((20_000, values[-1]), (15_001, -3), (778, 50), 300, 9001)
    buckets = metrics.curves["loss"].buckets(200)
    assert 100 <= len(buckets.first) <= 200 and buckets.rows.sum() == len(values)
    for first, last, _, finite, *figures in zip(*buckets, strict=True):
        covered = values[int(first) - 1 : int(last)]
        covered = covered[np.isfinite(covered)]
        assert finite == len(covered)
        np.testing.assert_allclose(figures, [covered.mean(), covered.min(), covered.max()] if len(covered) else np.nan)
    assert metrics.curves["rare"].buckets(200).first.tolist() == list(range(1000, 20_001, 1000))
    assert sum(len(part.first) for part in metrics.curves["loss"]._parts) < len(values) / 4


@pytest.mark.parametrize(
    "data", [b"\xef\xbb\xbf" + CLEAN, CLEAN.replace(b"\n", b"\r\n"), CLEAN.replace(b"\n", b"\n \n"), CLEAN[:-1]]
)
def test_ordinary_files_read_like_clean_ones(data):
    metrics = read(data)
    assert summary(metrics) == summary(read(CLEAN)) and not metrics.unreadable and not metrics.is_torn


@pytest.mark.parametrize("tail", [b'{"step": 4, "lo', b'{"step": 4, "loss": 0.', b"\0" * 40, b'{"\xc3'])
def test_a_torn_last_line_is_left_out(tail):
    metrics = read(CLEAN + tail)
    assert summary(metrics) == summary(read(CLEAN)) and metrics.is_torn and not metrics.unreadable


@pytest.mark.parametrize(
    "line",
    [
        b"junk",
        b"[1]",
        b"{}",
        b'{"loss": 1}',
        b'{"step": null}',
        b'{"step": 9, "loss": "x"}',
        b'{"step": 9, "loss": [1]}',
    ]
    + [pytest.param(b"[" * 5000, id="deep"), pytest.param(b'{"step": 9, "loss": 1' + b"0" * 400 + b"}", id="huge")],
)
def test_an_unreadable_line_is_counted_and_costs_no_other(line):
    metrics = read(CLEAN + line + b"\n" + CLEAN)
    assert (metrics.unreadable, metrics.first_unreadable) == (1, 4)
    assert summary(metrics) == summary(read(CLEAN + CLEAN))


def test_fuzzed_logs_are_read_without_an_error():
    draws = random.Random(0)
    for _ in range(300):
        data = bytearray(CLEAN)
        data[draws.randrange(len(data))] = draws.choice(b'\0\n",:{}[]e-9\xff')
        metrics = read(bytes(data) + b"\n" + CLEAN)
        assert metrics.unreadable <= 2 and metrics.curves["loss"].buckets(10).rows.sum() >= 3
