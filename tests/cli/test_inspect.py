import base64
import io
import json
import re
import subprocess
import sys
from collections import defaultdict
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pimm import HookBase
from pimm.checkpoint.weights import read_weights
from pimm.cli import main
from pimm.diagnostics.inspect.views import view_of
from pimm.utils import comm
from tests.support import CONFIG, ROOT, Net, Points, hooks, run_ranks, train
from tests.tasks.language.language import SMALL_MODEL, packed_run, picture


class Drawn(Points):
    """Each sample is augmented, and says how in a field that the page writes out."""

    loads = 0

    def __getitem__(self, index):
        Drawn.loads += 1
        return super().__getitem__(index) | {"drawn": torch.randint(10**9, ())}

    def sample_id(self, index):
        return f"<i>file {index}\x1b[2J"


class Stream:
    def __iter__(self):
        for index in range(comm.get_rank(), 12, comm.get_world_size()):
            yield Drawn()[index] | {"__key__": f"key {index}"}


class Seen(HookBase):
    def before_train(self):
        self.steps = {}

    def after_step(self):
        pairs = zip(self.trainer.step_data.micro_batches, self.trainer.comm_info["micro_batches"], strict=True)
        self.steps[self.trainer.global_step] = [
            (list(micro_batch.ids), batch.get("drawn", [])) for micro_batch, batch in pairs
        ]


def record(path, changes):
    return train(path, **changes, hooks=hooks(dict(type=Seen), save_freq=1)).hooks[-1].steps


def trained_on(parts):
    """The ids and the draws of each step, in the order of the global batch."""
    steps = defaultdict(lambda: ([], []))
    for step in parts[0]:
        for batches in zip(*(rank_steps[step] for rank_steps in parts), strict=True):
            for ids, drawn in batches:
                steps[step][0].extend(ids)
                steps[step][1].extend(map(int, drawn))
    return steps


def inspect(capsys, source, step, *words):
    assert main(["inspect", str(source), "--step", str(step), "--json", *words]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def draws(step):
    page = Path(f"step_{step}.html").read_text()
    return [int(number) for number in re.findall(r"<dt>drawn</dt><dd>[^:]*: \[(\d+)\]", page)]


REPLAY = dict(cache_size=3, augment=dict(type="duplicate_batches", n=2))
DRAWN = dict(data=dict(train=dict(type=Drawn, augment=True)))
RUNS = {
    "indexed": (1, DRAWN | dict(num_worker=2)),
    "two ranks": (2, DRAWN | dict(gradient_accumulation_steps=2, batch_size=2, parallel=dict(strategy="fsdp2"))),
    "rounds of two passes": (1, DRAWN | dict(epoch=4, eval_epoch=2)),
    "packed": (1, packed_run()),
    "stream": (1, dict(data=dict(train=dict(type=Stream)))),
    "replay": (1, dict(data=DRAWN["data"] | dict(replay=REPLAY))),
}


@pytest.mark.parametrize("name", RUNS)
def test_each_step_is_the_one_that_was_trained_on(tmp_path, capsys, name):
    ranks, changes = RUNS[name]
    parts = [record("run", changes)] if ranks == 1 else run_ranks(ranks, record, "run", changes)
    before = sorted(Path("run").rglob("*"))
    for step, (ids, drawn) in trained_on(parts).items():
        assert inspect(capsys, "run", step)["ids"] == ids
        assert draws(step) == drawn
    assert sorted(Path("run").rglob("*")) == before


def test_a_stream_on_two_ranks_is_read_by_two_from_the_nearest_checkpoint(monkeypatch):
    ids, drawn = trained_on(run_ranks(2, record, "run", RUNS["stream"][1]))[5]
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-m", "pimm", "inspect", "run", "--step", "5", "--json"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert json.loads(printed.splitlines()[-1])["ids"] == ids and draws(5) == drawn
    assert "Reading 2 steps from where run/model/" in printed


def test_a_config_is_enough_and_a_late_step_loads_no_more_than_the_first(capsys):
    Path("c.py").write_text(f"{CONFIG}\nfrom {__name__} import Drawn\ndata = dict(train=dict(type=Drawn))\nseed = 1")
    assert inspect(capsys, "c.py", 1)["ids"] == trained_on([record("run", DRAWN)])[1][0]
    Drawn.loads = 0
    inspect(capsys, "c.py", 1_000_000, "--options", "epoch=400000")
    assert Drawn.loads == 4 and not Path("exp").exists()
    assert main(["inspect", "c.py", "--step", "7"]) == 2
    assert "has 6 steps" in capsys.readouterr().err


def test_each_loss_is_that_of_the_sample_under_the_nearest_earlier_checkpoint(capsys):
    train("run", epoch=3, hooks=hooks(save_freq=1))
    model = Net()
    for step, checkpoint in (4, "epoch_1"), (6, "epoch_1"), (7, "epoch_2"):
        model.load_state_dict(read_weights(f"run/model/{checkpoint}.pth"))
        for sample in inspect(capsys, "run", step, "--loss")["samples"]:
            batch = torch.utils.data.default_collate([Points()[sample["id"]]])
            assert sample["loss"] == pytest.approx(model(batch)["loss"].item())


def test_the_supervised_text_is_marked_and_users_text_stays_text(capsys):
    attack = "<script>alert(1)</script> é"
    picture(width=8).save("a.png")
    turns = [dict(role="user", content=f"<image>{attack}?"), dict(role="assistant", content=attack)]
    Path("chats.jsonl").write_text(2 * (json.dumps(dict(messages=turns, image="a.png")) + "\n"))
    tiles = dict(type="TileImageProcessor", tile_size=4, max_tiles=2)
    encoder = dict(tokenizer="ByteTokenizer", image_processor=tiles, num_image_embeddings_per_tile=4)
    data = dict(train=dict(type="JsonConversations", path="chats.jsonl", encoder=encoder))
    train("run", model=SMALL_MODEL, batch_size=2, data=data)
    sample = inspect(capsys, "run", 1, "--loss")["samples"][0]
    page = Path("step_1.html").read_text()
    assert "<script" not in page and "chats.jsonl" in sample["file"] and "images: 2 of 4×4" in sample["size"]
    assert [unescape(text).strip() for text in re.findall("<mark>(.*?)</mark>", page)] == [attack] * 2
    shown = Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]*)', page)[1])))
    assert np.array_equal(np.asarray(shown)[::24, ::24], np.asarray(picture(width=8))[:, :4])


def test_a_name_cannot_drive_the_terminal_or_the_page(capsys):
    train("run", **DRAWN)
    assert main(["inspect", "run"]) == 0
    assert "\x1b" not in capsys.readouterr().out and "<i>" not in Path("step_1.html").read_text()


def test_clips_and_clouds_become_pictures():
    video = torch.linspace(-1, 1, 3).reshape(1, 3, 1, 1).expand(3, 3, 96, 100)
    frames = view_of(dict(video=video, prompt="A cat"), None).pictures["video"]
    assert [np.unique(frame).tolist() for frame in frames] == [[0], [128], [255]]
    cloud = dict(
        coord=torch.rand(50, 3), segment=torch.arange(50) % 3, feat=torch.rand(50, 6), offset=torch.tensor([50])
    )
    view = view_of(cloud, None)
    assert list(view.pictures) == ["points by segment", "points by feat"] and view.sizes == ["50 points"]


def test_a_run_in_a_bucket(bucket, capsys):
    ids = trained_on([record(f"{bucket}/run", DRAWN)])[5][0]
    result = inspect(capsys, f"{bucket}/run", 5, "--loss")
    assert result["ids"] == ids and "model/step_3." in Path("step_5.html").read_text()


class Encoded(Points):
    def preview(self, index):
        return {"image": picture(index)}


def test_a_dataset_may_lend_the_pictures_that_its_samples_lack(capsys):
    train("run", data=dict(train=dict(type="ConcatDataset", datasets=[dict(type=Encoded)])))
    inspect(capsys, "run", 1)
    assert Path("step_1.html").read_text().count("<img") == 4
