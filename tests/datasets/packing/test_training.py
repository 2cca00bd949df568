"""Packing under the real trainer."""

import json
import re
from pathlib import Path

import pytest
import torch

from pimm import HookBase
from pimm.datasets.multimodal import TokenCollator
from pimm.utils import comm
from pimm.utils.errors import ConfigError, SampleError
from tests.support import (
    assert_resumes_everywhere,
    assert_same,
    hooks,
    rows,
    run_ranks,
    train,
    train_until,
    weights,
)
from tests.tasks.language.language import (
    LENGTHS,
    TIMED_TAGS,
    Tokens,
    byte_encoder,
    image_bytes,
    packed_run,
    picture,
    two_stream_run,
    write_tar,
)

REPORTING = hooks(dict(type="SequencePackingPadding", every_n=3))
TIED_LLAMA = dict(
    model_type="llama",
    vocab_size=50,
    hidden_size=8,
    intermediate_size=8,
    num_hidden_layers=1,
    num_attention_heads=2,
    tie_word_embeddings=True,
)


class Seen(HookBase):
    def before_train(self):
        self.trainer.seen = []

    def after_step(self):
        self.trainer.seen.append(self.trainer.sample_ids)


class TokenStream:
    """Splits itself over the ranks, and has no state of its own."""

    def __iter__(self):
        tokens = Tokens(LENGTHS)
        return (tokens[index] for index in range(comm.get_rank(), len(tokens), comm.get_world_size()))


class Clouds:
    """Each load drops a random share of the points."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        points = 10 + 4 * index - int(torch.randint(3, ()))
        return dict(coord=torch.randn(points, 3), offset=torch.tensor([points]))


class CloudNet(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 1)

    def forward(self, batch):
        return {"loss": super().forward(batch["coord"]).square().mean(), "loss_count": len(batch["coord"])}


def shards(damaged=None):
    """Captions of images with one to four tiles."""
    members = []
    for index in range(8):
        image = b"junk" if index == damaged else image_bytes(picture(index, 4 + 4 * (index % 2), 4 + 4 * (index % 3)))
        members += [(f"{index}.png", image), (f"{index}.txt", b"word " * index + b"end")]
    fields = dict(sample_type="CaptioningSample", field_map=dict(image="png", caption="txt"))
    path = str(write_tar(Path("shard.tar").absolute(), members))
    return dict(type="WebDatasetShards", shards=path, encoder=byte_encoder(), **fields)


def case(name):
    if name == "shards":
        return packed_run(train=shards(), packing=dict(capacity=200))
    if name == "stream":
        return packed_run(train=dict(type=TokenStream), packing=dict(capacity=32, buffer_size=5))
    if name == "clouds":
        data = dict(train=dict(type=Clouds), packing=dict(capacity=70, length_margin=0.25))
        return dict(model=dict(type=CloudNet), batch_size=2, data=data)
    if name == "accumulated":
        return packed_run() | dict(batch_size=1, gradient_accumulation_steps=2)
    return two_stream_run() if name == "two streams" else packed_run()


def test_each_sample_comes_once_a_pass_in_a_known_number_of_steps():
    trainer = train("run", **packed_run(), hooks=hooks(dict(type=Seen)))
    assert len(trainer.train_loader) == 3 and trainer.total_steps == trainer.global_step == 6
    first, second = trainer.seen[:3], trainer.seen[3:]
    assert sorted(sum(first, [])) == sorted(sum(second, [])) == list(range(len(LENGTHS)))
    assert first != second and trainer.samples_seen == 2 * len(LENGTHS)
    assert "a step holds 4.7 samples" in Path("run/train.log").read_text()


def test_a_stream_gives_each_sample_once_and_says_what_a_step_holds():
    trainer = train("run", **case("stream"), epoch=1, hooks=hooks(dict(type=Seen)))
    assert sorted(sum(trainer.seen, [])) == list(range(len(LENGTHS)))
    assert re.search(r"a step holds about \d\.\d samples", Path("run/train.log").read_text())


def test_the_run_equals_a_plain_loop_over_the_same_samples_padded():
    trainer = train("run", **packed_run(), hooks=hooks(dict(type=Seen)))
    model = train("start", **packed_run(), optimizer=dict(type="SGD", lr=0.0)).module
    optimizer, tokens = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), Tokens(LENGTHS)
    for indices in trainer.seen:
        optimizer.zero_grad()
        model(TokenCollator()([tokens[index] for index in indices]))["loss"].backward()
        optimizer.step()
    assert_same(trainer, model.state_dict(), 1e-5)
    assert_same(trainer, train("accumulated", **case("accumulated")), 1e-5)


@pytest.mark.parametrize("name", ["tokens", "accumulated", "shards", "stream", "clouds", "two streams"])
def test_resumes_exactly_from_every_step(name):
    assert_resumes_everywhere("runs", without=TIMED_TAGS, **case(name), hooks=REPORTING)


@pytest.mark.parametrize("name", ["shards", "stream"])
def test_workers_change_nothing(name):
    changes = case(name)
    assert_resumes_everywhere("runs", steps=[2], resumed=dict(num_worker=2), **changes)


def _runs_on_ranks(plans):
    results = {}
    for name, (stop, changes) in plans.items():
        results[name] = weights(train(name, **changes) if stop is None else train_until(stop, name, **changes))
    return results


def test_two_ranks_equal_one_and_either_resumes_the_other():
    """The last step of a pass has one pack, so one rank has nothing but a filler."""
    llama = packed_run() | dict(model=dict(type="HuggingFaceCausalLM", config=TIED_LLAMA))
    cases = {
        "tokens": packed_run(),
        "shards": case("shards"),
        "two streams": two_stream_run() | dict(batch_size=2),
        "accumulated": packed_run() | dict(gradient_accumulation_steps=2),
        "sharded": llama | dict(parallel=dict(strategy="fsdp2")),
    }
    train_until(2, "grown", **packed_run())
    plans = {name: (None, changes) for name, changes in cases.items()}
    plans |= {"grown": (None, packed_run() | dict(resume=True)), "shrunk": (2, packed_run())}
    two = run_ranks(2, _runs_on_ranks, plans)[0]
    one = {name: weights(train(f"one-{name}", **changes)) for name, changes in cases.items()}
    for own in (one, two):  # Two ranks hold half the streams each, so their marks are lower.
        del own["two streams"]["padding._extra_state"]
    for name in cases:
        assert_same(two[name], one[name], 1e-5)
    assert_same(two["grown"], one["tokens"], 1e-5)
    assert_same(train("shrunk", **packed_run(), resume=True), one["tokens"], 1e-5)


def _resume_on_ranks(cases):
    for name, changes in cases.items():
        assert_resumes_everywhere(name, [1, 2], TIMED_TAGS, **changes, hooks=REPORTING)


def test_two_ranks_resume_exactly():
    cases = {name: case(name) | dict(batch_size=2) for name in ("tokens", "stream", "two streams")}
    run_ranks(2, _resume_on_ranks, cases)


def test_held_out_token_dicts_are_padded_without_a_collate():
    def loss(name, **data):
        changes = packed_run(val=dict(type=Tokens, lengths=LENGTHS[1:]), allow_overlap=True, **data)
        train(name, **changes, epoch=1, batch_size_val=3, hooks=hooks(dict(type="AnswerEvaluator")))
        return rows(name)[-1]["val/loss"]

    assert loss("default") == loss("named", collate="TokenCollator")


def test_initial_weights_bring_no_marks_from_their_run():
    long = train("long", **two_stream_run(), epoch=1)
    short = train("short", **two_stream_run(sizes=[(2, 3)]), epoch=1, weight="long/model/model_last.pth")
    assert [own.module.padding.marks[3] for own in (long, short)] == [384, 128]


def test_a_resume_refuses_other_packs():
    train_until(1, "run", **packed_run())
    with pytest.raises(ConfigError, match="capacity"):
        train("run", **packed_run(packing=dict(capacity=40)), resume=True)
    with pytest.raises(ConfigError, match="lengths"):
        train("run", **packed_run(train=dict(type=Tokens, lengths=LENGTHS[::-1])), resume=True)


@pytest.mark.parametrize("overflow, tag", [("drop", "data/dropped_samples"), ("truncate", "data/truncated_samples")])
def test_long_samples_are_counted_in_the_logs(overflow, tag):
    train("run", **packed_run(packing=dict(capacity=18, overflow=overflow)))
    assert [row[tag] for row in rows("run") if tag in row] == [2, 4]


def test_a_long_sample_stops_the_run_before_it_has_a_folder():
    with pytest.raises(ConfigError, match="2 of 14 samples are too long. Sample 3 has length 24"):
        train("run", **packed_run(packing=dict(capacity=18)))
    assert not Path("run").exists()


@pytest.mark.parametrize("packing", [None, dict(capacity=200)], ids=["padded", "packed"])
@pytest.mark.parametrize("source", ["shard", "lines"])
def test_damaged_samples_follow_max_bad_samples(source, packing):
    lines = [json.dumps({"text": "word " * index + "end"}) for index in range(8)]
    Path("texts.jsonl").write_text("\n".join([*lines[:5], '{"text": "cut', *lines[6:]]))
    texts = dict(type="JsonConversations", path="texts.jsonl", encoder=byte_encoder())
    dataset, name = (shards(damaged=5), "shard.tar/5") if source == "shard" else (texts, "texts.jsonl:6")
    with pytest.raises(SampleError, match=name):
        train("strict", **packed_run(train=dataset, packing=packing))
    train("run", **packed_run(train=dataset, packing=packing, max_bad_samples=1))
    assert rows("run")[-1]["data/bad_samples"] == 1 and name in Path("run/train.log").read_text()
