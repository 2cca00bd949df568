"""`pimm predict` on a run and on its exports, beside the pipelines of transformers."""

import json
import os
from pathlib import Path

import pytest
import torch

import pimm
from pimm.cli import main
from pimm.tasks.language.models.hugging_face import HuggingFaceCausalLM
from tests.support import run_ranks
from tests.tasks.language.pretrained import save_tiny

LONGEST = 12


def trained_project(folder, task, family, *options):
    """A folder with a `run`, and the first records of its starter as `questions.jsonl`."""
    base = save_tiny(folder / "base", family)
    project = folder / "project"
    assert main(["init", str(project), "--task", task]) == 0
    records = (project / "train.jsonl").read_text().splitlines()
    (project / "train.jsonl").write_text("\n".join(records[:12]))
    (project / "questions.jsonl").write_text("\n".join(records[:5]))
    options = [f"pretrained={base}", "lr=0.03", "epoch=3", "evaluate=False", f"save_path={project}/run", *options]
    assert main(["train", str(project / "config.py"), "--options", *options]) == 0
    return project


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return trained_project(tmp_path_factory.mktemp("chat"), "chat", "llama", "added_tokens=['<plan>']")


def predict(model, questions, output, *flags):
    arguments = [model, questions, "--output", output, "--max-new-tokens", LONGEST, *flags]
    return main(["predict", *map(str, arguments)])


def results(folder, name="questions.jsonl"):
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


def answers(folder):
    return [result["prediction"] for result in results(folder)]


def test_a_run_and_its_exports_answer_as_a_pipeline_does(chat):
    import transformers

    assert main(["export", f"{chat}/run", "tuned"]) == main(["export", f"{chat}/run", "adapter", "--adapter"]) == 0
    pipeline = transformers.pipeline("text-generation", "tuned")
    records = results(chat)
    outputs = [pipeline(record["messages"][:-1], max_new_tokens=LONGEST, do_sample=False) for record in records]
    expected = [output[0]["generated_text"][-1]["content"] for output in outputs]
    assert all(expected)
    for number, model in enumerate((chat / "run", "tuned", "adapter")):
        assert predict(model, chat / "questions.jsonl", f"answers{number}", "--batch-size", 3) == 0
        assert answers(f"answers{number}") == expected
    assert [result["messages"] for result in results("answers0")] == [record["messages"] for record in records]
    predictor = pimm.load_predictor("tuned")
    assert predictor(records, LONGEST) == expected
    question = {"messages": [{"role": "user", "content": "Hello"}]}
    assert predictor("Hello", LONGEST) == predictor(question, LONGEST)


def test_images_are_answered_alike_in_a_batch_and_from_the_export(tmp_path):
    project = trained_project(tmp_path, "vision-language", "idefics3", "image_size=16")
    assert main(["export", f"{project}/run", "tuned"]) == 0
    assert predict(project / "run", project / "questions.jsonl", "together") == 0
    assert predict("tuned", project / "questions.jsonl", "alone", "--batch-size", 1) == 0
    assert answers("together") == answers("alone")


def test_a_bad_record_keeps_its_line_and_fails_the_command(chat):
    lines = ['{"instruction": "Hi", "id": 1}', "{broken", '{"id": 3}', '{"prompt": "One, two,", "id": 4}']
    Path("questions.jsonl").write_text("\n".join(lines))
    for _ in range(2):  # The second time, the result is there already.
        assert predict(chat / "run", "questions.jsonl", "answers") == 1
    written = results("answers")
    assert [result.get("id") for result in written] == [1, None, 3, 4]
    assert [result["finish_reason"] == "error" for result in written] == [False, True, True, False]
    assert "questions.jsonl:3" in written[2]["error"]


def test_no_input_is_replaced_and_no_two_share_a_result(chat, capsys):
    Path("a.jsonl").write_text('{"instruction": "Hi"}')
    Path("a.json").write_text('[{"instruction": "Hi"}]')
    assert predict(chat / "run", "a.jsonl", ".", "--overwrite") == 2
    assert "would replace" in capsys.readouterr().err
    assert predict(chat / "run", ".", "answers") == 2
    assert "would both be written as a.jsonl" in capsys.readouterr().err


def test_sampling_follows_the_seed(chat):
    for output, seed in (("a", 0), ("b", 0), ("c", 1)):
        assert predict(chat / "run", chat / "questions.jsonl", output, "--temperature", 2, "--seed", seed) == 0
    assert answers("a") == answers("b") != answers("c")


def test_a_batch_that_does_not_fit_is_split(chat, monkeypatch):
    assert predict(chat / "run", chat / "questions.jsonl", "whole") == 0
    generate = HuggingFaceCausalLM._generate

    def two_at_most(self, batch):
        if len(batch["tokens"]) > 2:
            raise torch.OutOfMemoryError
        return generate(self, batch)

    monkeypatch.setattr(HuggingFaceCausalLM, "_generate", two_at_most)
    assert predict(chat / "run", chat / "questions.jsonl", "split") == 0
    assert results("split") == results("whole")


def test_two_ranks_write_what_one_does(chat):
    assert predict(chat / "run", chat / "questions.jsonl", "one") == 0
    run_ranks(2, predict, chat / "run", chat / "questions.jsonl", os.path.abspath("two"))
    assert results("two") == results("one")
