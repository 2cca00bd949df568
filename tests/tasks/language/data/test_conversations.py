import base64
import bz2
import gzip
import json
import lzma
import os
import pickle
import random
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pimm.datasets.packing.fingerprint import fingerprint
from pimm.datasets.sources import DamagedSampleError, JsonConversations
from pimm.utils.errors import ConfigError
from tests.tasks.language.language import CHATML, hf_tokenizer, image_bytes, picture

ANSWER = {"role": "assistant", "content": "Ça va\u2028bien"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}, ANSWER]}
RECORDS = [CHAT, {"text": "plain"}, CHAT]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


def dataset_of(*records, **options):
    Path("data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return JsonConversations("data.jsonl", **options)


def contents(dataset):
    return [getattr(sample, "text", None) or sample.messages for sample in dataset]


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        f"\n \n{LINES}\n\n\t\n".replace("\n", "\r\n").encode("utf-8-sig"),
        LINES.replace("\n", "\r").encode(),
        LINES.replace("\n", "\n\ufeff").encode(),
        LINES.encode("utf-16"),
        json.dumps(RECORDS).encode(),
        json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
        json.dumps(RECORDS, indent=2).encode("utf-16"),
        gzip.compress(LINES.encode("utf-16")),
        bz2.compress(LINES.encode()),
        lzma.compress(json.dumps(RECORDS).encode()),
    ],
    ids=["clean", "windows", "cr", "joined files", "utf-16", "list", "indented list", "utf-16 list", "gz", "bz2", "xz"],
)
def test_ordinary_files_read_like_clean_ones(data, monkeypatch):
    monkeypatch.setattr("pimm.tasks.language.data.records._CHUNK", 128)
    os.mkdir("mes données")
    Path("mes données/A.JSONL").write_bytes(data)
    assert contents(JsonConversations("mes données")) == [CHAT["messages"], "plain", CHAT["messages"]]


def test_all_forms_of_a_question_about_an_image_agree():
    os.makedirs("images/sub")
    picture().save("images/sub/é 1.png")
    inline = "data:image/png;base64," + base64.b64encode(image_bytes(picture())).decode()

    def chat(part, **beside):
        return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "Hi"}]}, ANSWER], **beside}

    llava = [{"from": "human", "value": "<image>\nHi"}, {"from": "gpt", "value": ANSWER["content"]}]
    dataset = dataset_of(
        {"id": 1, "image": "sub/é 1.png", "conversations": llava},
        {"image": ["sub\\e\u0301 1.png"], "conversations": llava},
        chat({"type": "image"}, images=["sub/é 1.png"]),
        chat({"type": "image", "image": "sub/é 1.png"}),
        chat({"type": "image_url", "image_url": {"url": inline}}),
        image_folder="images",
    )
    for sample in dataset:
        assert sample.messages == [{"role": "user", "content": "<image>\nHi"}, ANSWER]
        assert [image.tobytes() for image in sample.images] == [picture().tobytes()]
    before = fingerprint(dataset)
    picture(0, 9, 9).save("images/unrelated.png")
    assert fingerprint(dataset) == before
    picture(0, 9, 9).save("images/sub/é 1.png")
    assert fingerprint(dataset) != before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"messages": [', "not JSON"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b"7", "must be a JSON object"),
        (b'{"prompt": "a"}', "It has prompt .str."),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', "role 'narrator'"),
        (b'{"messages": [{"role": "user"}]}', "has no text"),
        (b'{"video": "a.mp4", "messages": []}', "has video"),
        (b'{"a":' * 100_000, "max_json_depth"),
        (json.dumps(CHAT | {"image": "gone.png"}).encode(), "gone.png: there is no such file"),
        (json.dumps(CHAT | {"image": "cut.png"}).encode(), "cut.png: .*truncated"),
        (json.dumps(CHAT | {"image": "https://example.invalid/a.png"}).encode(), "not local"),
    ],
    ids=range(11),
)
def test_a_damaged_record_is_named_with_its_line(line, message):
    Path("cut.png").write_bytes(image_bytes(picture(0, 40, 40))[:999])
    Path("data.jsonl").write_bytes(b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}\n')
    dataset = JsonConversations("data.jsonl")
    with pytest.raises(DamagedSampleError, match=f"data.jsonl:3: .*{message}"):
        dataset[1]
    assert (dataset[0].text, dataset[2].text, dataset[2].__key__[-12:]) == ("a", "b", "data.jsonl:4")


@pytest.mark.parametrize(
    ("data", "message"),
    [(b'[\n{"text": "a"},\n{]', "line 3"), (gzip.compress(b"{}")[:-9], "ended"), (b"[" * 100_000, "max_json_depth")],
    ids=range(3),
)
def test_a_file_that_cannot_be_read_at_all_stops_the_run(data, message):
    Path("data.json").write_bytes(data)
    with pytest.raises(ConfigError, match=f"data.json.*{message}"):
        JsonConversations("data.json")


@pytest.mark.parametrize("line", ["[1, 2]", "{", "[" * 1000])
def test_a_damaged_first_line_is_one_bad_sample(line):
    Path("data.jsonl").write_text(f'{line}\n{{"text": "a"}}')
    dataset = JsonConversations("data.jsonl")
    with pytest.raises(DamagedSampleError, match="data.jsonl:1: "):
        dataset[0]
    assert dataset[1].text == "a"


@pytest.mark.parametrize("template", [None, CHATML], ids=["fallback", "template"])
def test_a_records_system_prompt_and_weights_take_effect(template):
    tokenizer, question = hf_tokenizer(template), CHAT["messages"][0]
    answers = [dict(role="assistant", content=text, weight=weight) for text, weight in (("dog", 0), ("cat", 1))]
    record = {"system": "Be brief.", "messages": [question, answers[0], question, answers[1]]}
    sample = dataset_of(record, encoder=dict(tokenizer=tokenizer))[0]
    assert "Be brief." in tokenizer.decode(sample.tokens) and "dog" in tokenizer.decode(sample.tokens)
    assert tokenizer.decode(sample.labels[sample.labels >= 0], skip_special_tokens=True).strip() == "cat"


def test_an_empty_file_among_others_is_named(caplog):
    Path("a.jsonl").write_text('{"text": "a"}\n')
    Path("b.jsonl").write_text("\n")
    assert len(JsonConversations("*.jsonl")) == 1 and "b.jsonl" in caplog.text


def test_a_folder_gives_each_file_once_and_names_what_it_passes_over(caplog):
    os.mkdir("v[2]")
    for name in ("a.jsonl", "a.jsonl.gz", "b.json.gz", "c.csv"):
        Path("v[2]", name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(LINES.encode()))
    assert len(JsonConversations("v[2]")) == 6 and "not read as samples: a.jsonl.gz, c.csv" in caplog.text
    assert len(JsonConversations("v[2]/*.jsonl")) == 3


VALUES = st.recursive(st.text('[]{},"\\ é\n', max_size=6), lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@given(st.lists(st.fixed_dictionaries({"text": VALUES}), max_size=5), st.sampled_from([None, 1]), st.integers(4, 40))
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_a_list_is_indexed_as_json_reads_it(monkeypatch, records, indent, chunk):
    monkeypatch.setattr("pimm.tasks.language.data.records._CHUNK", chunk)
    Path("a.json").write_text(json.dumps(records, indent=indent))
    [file] = JsonConversations("a.json").files
    assert [file.record(number) for number in range(len(file))] == records


def test_a_list_stays_on_disk(monkeypatch):
    import tracemalloc

    monkeypatch.setattr("pimm.tasks.language.data.records._CHUNK", 2**14)
    size = Path("a.json").write_text(json.dumps([{"text": "word " * 400}] * 2000))
    tracemalloc.start()
    dataset, peak = JsonConversations("a.json"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(dataset) == 2000 and peak < size / 5


@pytest.mark.parametrize("limit", ["max_text_characters", "max_record_bytes"])
def test_a_giant_text_is_refused_by_its_line(limit):
    with pytest.raises(DamagedSampleError, match=f"data.jsonl:2: .*limits.{limit}=999"):
        dataset_of(CHAT, {"text": "word " * 200}, limits={limit: 999})[1]


def test_parquet_and_datasets_folders_read_as_json_does():
    import datasets

    calls = [{"type": "function", "function": {"name": name, "arguments": {name: 1}}} for name in "ab"]
    records = [{"messages": [CHAT["messages"][0], ANSWER | {"tool_calls": [call]}]} for call in calls] + [CHAT]
    table = datasets.Dataset.from_list(records)
    table = table.add_column("image", [{"bytes": image_bytes(picture()), "path": "a.png"}, None, None])
    table = table.cast_column("image", datasets.Image())
    table.save_to_disk("saved")
    datasets.DatasetDict(train=table.select([2]), test=table).save_to_disk("splits")
    table.to_parquet("clone/data/train-00000-of-00001.parquet", batch_size=2)
    Path("clone/README.md").write_text("A dataset's repository.")
    for options in (dict(path="saved"), dict(path="splits", split="test"), dict(path="clone/data"), dict(path="clone")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("hf").absolute())
            dataset = pickle.loads(pickle.dumps(JsonConversations(**options)))
        assert contents(dataset) == [record["messages"] for record in records]
        assert [[image.tobytes() for image in sample.images] for sample in dataset] == [[picture().tobytes()], [], []]
        assert fingerprint(dataset)
    with pytest.raises(ConfigError, match="no split 'val'"):
        JsonConversations("splits", split="val")
    Path("cut.parquet").write_bytes(Path("clone/data/train-00000-of-00001.parquet").read_bytes()[:-9])
    with pytest.raises(ConfigError, match="cut.parquet"):
        JsonConversations("cut.parquet")


def test_fuzzed_records_give_samples_or_named_errors():
    draws = random.Random(0)
    words = ["messages", "conversations", "text", "image", "images", "role", "from", "content", "type", "image_url"]

    def mutate(value):
        if draws.random() < 0.12:
            return draws.choice([None, 1, True, "", "\0", [], {}, [value], {draws.choice(words): value}, *words])
        if isinstance(value, dict):
            return {draws.choice(words) if draws.random() < 0.1 else key: mutate(item) for key, item in value.items()}
        return [mutate(item) for item in value] if isinstance(value, list) else value

    picture().save("a.png")
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "a"}]
    records = [mutate({"messages": [{"role": "user", "content": parts}, ANSWER], "images": []}) for _ in range(1500)]
    dataset, failures = dataset_of(CHAT, *records), 0
    for index in range(len(dataset)):
        try:
            dataset[index]
        except DamagedSampleError as error:
            failures += f"data.jsonl:{index + 1}: " in str(error)
    assert 500 < failures < 1400 and fingerprint(dataset)


def test_a_holdout_sets_aside_whole_records_that_training_never_sees():
    Path("texts.jsonl").write_text("".join(json.dumps({"text": str(number)}) + "\n" for number in range(45)))
    training, held_out = (JsonConversations("texts.jsonl", holdout=0.1, held_out=side) for side in (False, True))
    assert len(held_out) == 5 and [sample.text for sample in held_out] != list("01234")
    assert sorted(int(sample.text) for sample in [*training, *held_out]) == list(range(45))
    assert held_out.sample_id(0).endswith(f"texts.jsonl:{int(held_out[0].text) + 1}")
    with pytest.raises(ConfigError, match="above 0 for held_out=True"):
        JsonConversations("texts.jsonl", held_out=True)


def test_a_damaged_copy_in_the_cache_is_made_again():
    Path("texts.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n{"text": "b"}\n'))
    assert len(JsonConversations("texts.jsonl.gz")) == 2
    [copy] = Path(".cache/copies").glob("*.unpacked")
    copy.write_bytes(copy.read_bytes()[:14])
    assert len(JsonConversations("texts.jsonl.gz")) == 2


def test_the_records_of_two_splits_have_other_ids():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"text": ["one"]})
    datasets.DatasetDict(train=table, validation=table).save_to_disk("texts")
    ids = [JsonConversations("texts", split=split).sample_id(0) for split in (None, "train", "validation")]
    assert ids[0] == ids[1] != ids[2]
