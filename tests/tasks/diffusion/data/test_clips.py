"""Clips from anywhere in a file, against decoding the whole file with PyAV."""

import io

import av
import numpy as np
import pytest

from pimm.datasets import tally
from pimm.tasks.diffusion.data.clips import read_clip
from pimm.tasks.diffusion.data.streams import VideoStream
from tests.tasks.diffusion.videos import numbered, numbers, write


def moving(count):
    """A texture that pans, under some grain."""
    draws = np.random.default_rng(0)
    texture, grain = draws.integers(160, size=(64, 64 + count, 3)), draws.integers(96, size=(count, 64, 64, 3))
    return (np.stack([texture[:, time : time + 64] for time in range(count)]) + grain).astype(np.uint8)


def decoded(file):
    with av.open(str(file)) as container:
        container.streams.video[0].thread_count = 1  # With threads, H.264 conceals no damage.
        frames = [frame.to_ndarray(format="rgb24", interpolation="BICUBIC") for frame in container.decode(video=0)]
    return np.stack(frames).transpose(3, 0, 1, 2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", dict(g="10")),
        ("a.mov", {"x264-params": "keyint=10:open-gop=1:b-adapt=0"}),
        ("a.mkv", dict(g="10")),
        ("a.ts", dict(g="10")),
        ("a.mpg", dict(codec="mpeg2video")),
        ("a.avi", dict(codec="mpeg4")),
        ("a.webm", dict(codec="libvpx")),
    ],
)
def test_every_start_gives_the_frames_of_a_full_decode(tmp_path, name, options):
    write(tmp_path / name, moving(40), pix_fmt="yuv420p", **options)
    whole, starts = decoded(tmp_path / name), []
    for place in np.linspace(0, 1, 70):
        clip = read_clip(name, 4, 64, 64, stride=2, place=place)
        (start,) = [start for start in range(34) if np.array_equal(clip, whole[:, start : start + 7 : 2])]
        starts.append(start)
    assert starts == sorted(starts)
    if name.endswith(".mpg"):  # Only some frames of a program stream bear a time, so its length is an estimate.
        assert len(set(starts)) > 24
    else:
        assert set(starts) >= set(range(32))


def test_a_clip_near_the_end_decodes_little(tmp_path, monkeypatch):
    write(tmp_path / "a.mp4", moving(200), g="10")
    seen, timed = [], VideoStream.decode
    monkeypatch.setattr(VideoStream, "decode", lambda *args: (seen.append(1) or pair for pair in timed(*args)))
    read_clip("a.mp4", 4, 8, 8, place=0.9)
    assert 4 <= len(seen) < 14


@pytest.mark.parametrize(
    ("fps", "times", "expected"),
    [
        (10, None, [0, 2, 5, 7]),
        (25, None, [0, 1, 2, 3]),
        (50, None, [0, 0, 1, 1]),
        (5, [0, 1, *range(14, 52)], [0, 1, 1, 3]),
    ],
)
def test_a_target_rate_takes_the_frames_that_show_then(tmp_path, fps, times, expected):
    write(tmp_path / "a.mp4", numbered(40), times=times)
    assert numbers(read_clip("a.mp4", 4, 8, 8, fps=fps)) == expected
    assert numbers(read_clip("a.mp4", 4, 8, 8, fps=fps, place=1))[-1] >= 37
    with pytest.raises(ValueError, match="too short.* at fps=1, and 4"):
        read_clip("a.mp4", 4, 8, 8, fps=1, place=0.5)


def test_metadata_that_is_not_utf_8(tmp_path):
    write(file := tmp_path / "a.mkv", numbered(4))
    file.write_bytes(file.read_bytes().replace(b"Lavf", "café".encode("latin-1")))
    assert numbers(read_clip(str(file), 2, 8, 8)) == [0, 1]


def test_a_recording_that_does_not_state_its_length(tmp_path):
    write(tmp_path / "a.mkv", numbered(40), g="10")
    live = io.BytesIO()
    with av.open("a.mkv") as source, av.open(live, "w", "matroska", options={"live": "1"}) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        stream.metadata.clear()
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            target.mux(packet)
    assert av.open(io.BytesIO(live.getvalue())).duration is None
    assert [numbers(read_clip("live", 2, 8, 8, place=place, file=live)) for place in (0.01, 1)] == [[0, 1], [38, 39]]


def test_damage_that_pyav_decodes_is_decoded_and_counted(tmp_path):
    write(tmp_path / "a.mp4", moving(6))
    data = bytearray((tmp_path / "a.mp4").read_bytes())
    start = data.index(b"mdat") + 1500
    data[start : start + 600] = bytes(range(200)) * 3
    (tmp_path / "a.mp4").write_bytes(data)
    tally.collect()
    assert np.array_equal(read_clip("a.mp4", 6, 64, 64), decoded("a.mp4"))
    ((name, _, note),) = tally.collect()
    assert name == "corrupt_frames" and "a.mp4" in note
