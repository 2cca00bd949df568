"""From `pimm init` to a folder that transformers opens, with tiny models in place of the downloaded ones."""

import json
import os
from pathlib import Path

import pytest
import torch

from pimm import HookBase
from pimm.cli import main
from pimm.config import load_config
from pimm.engines.train import build_trainer
from pimm.utils.errors import ConfigError
from tests.support import assert_resumes_everywhere, assert_same, hooks, rows, run_ranks, train, train_until, weights
from tests.tasks.language.language import TIMED_TAGS, Tokens, image_bytes, picture, write_tar
from tests.tasks.language.pretrained import save_tiny

ADAMW = dict(type="AdamW", lr=0.01, eps=1e-3)


def loss_in_transformers(model, folder, file):
    """The mean loss of the answers in a JSON Lines file, with nothing of pimm."""
    from PIL import Image
    from transformers import AutoProcessor

    processor, total, count = AutoProcessor.from_pretrained(folder), 0, 0
    for record in map(json.loads, Path(file).read_text().splitlines()):
        messages = record["messages"]
        if "image" in record:
            messages = [{**message, "content": [dict(type="text", text=message["content"])]} for message in messages]
            messages[0]["content"].insert(0, dict(type="image", image=Image.open(record["image"])))

        def encode(part, **options):
            return processor.apply_chat_template(part, tokenize=True, return_dict=True, return_tensors="pt", **options)

        inputs = encode(messages)
        labels = torch.full_like(inputs["input_ids"], -100)
        for turn in range(1, len(messages), 2):
            start = encode(messages[:turn], add_generation_prompt=True)["input_ids"].shape[1]
            answer = slice(start, encode(messages[: turn + 1])["input_ids"].shape[1] - 1)  # Less the final line break.
            labels[:, answer] = inputs["input_ids"][:, answer]
        total += model(**inputs, labels=labels).loss.item() * (labels >= 0).sum().item()
        count += (labels >= 0).sum().item()
    return total / count


@pytest.mark.parametrize(("task", "family"), [("chat", "llama"), ("vision-language", "idefics3")])
def test_a_new_project_trains_resumes_and_exports(task, family, capsys):
    import peft
    import transformers

    base = save_tiny(Path("base").absolute(), family)
    assert main(["init", "project", "--task", task]) == 0
    os.chdir("project")
    records = Path("train.jsonl").read_text().splitlines()
    Path("train.jsonl").write_text("\n".join(records[2:24]))
    Path("val.jsonl").write_text("\n".join(records[:2]))
    options = [f"pretrained={base}", "lr=0.02", "epoch=2", *["image_size=16"] * (task != "chat")]
    command = ["train", "--config-file", "config.py", "--options", *options]
    assert main([*command, "save_path=straight"]) == 0
    assert "Answer 0: " in Path("straight/train.log").read_text()
    trainer = build_trainer(load_config("straight/config.py", dict(save_path="run")))
    trainer.register_hooks([dict(type="tests.support.StopAt", step=3)])
    with pytest.raises(SystemExit, match="143"):
        trainer.train()
    assert main([*command, "save_path=run", "resume=True"]) == 0
    loss, tags = rows("run")[-1]["val/loss"], {tag for row in rows("run") for tag in row}
    assert ("SequencePackingPadding/image_tokens_per_step" in tags) == (task != "chat")
    assert main(["eval", "run"]) == 0 and json.loads(capsys.readouterr().out.splitlines()[-1])["val/loss"] == loss
    assert loss == rows("straight")[-1]["val/loss"]

    assert main(["export", "run", "tuned"]) == main(["export", "run", "adapter", "--adapter"]) == 0
    auto = transformers.AutoModelForCausalLM if task == "chat" else transformers.AutoModelForImageTextToText
    assert loss_in_transformers(auto.from_pretrained("tuned"), "tuned", "val.jsonl") == pytest.approx(loss, rel=1e-4)
    untuned = auto.from_pretrained(base)
    assert loss_in_transformers(untuned, "tuned", "val.jsonl") > loss + 0.5
    adapted = peft.PeftModel.from_pretrained(untuned, "adapter")
    assert loss_in_transformers(adapted, "adapter", "val.jsonl") == pytest.approx(loss, rel=1e-4)
    assert 5 in transformers.GenerationConfig.from_pretrained("tuned").eos_token_id  # <|im_end|>
    assert main(["export", "run", "tuned"]) == 2 and "exists already" in capsys.readouterr().err


class ThawNorm(HookBase):
    def before_step(self):
        self.trainer.module.model.get_decoder().norm.requires_grad_(self.trainer.global_step == 2)


def text_run(**model):
    model = dict(type="HuggingFaceCausalLM", pretrained="base", **model)
    data = dict(train=dict(type=Tokens, lengths=[3, 17, 9, 24, 5, 12]), packing=dict(capacity=32))
    return dict(model=model, data=data, batch_size=1, optimizer=ADAMW)


def test_lora_in_bfloat16_resumes_exactly_and_only_onto_the_same_weights():
    save_tiny("base", "llama")
    run = text_run(lora=dict(r=2, lora_dropout=0.1), dtype="bfloat16", gradient_checkpointing=True)
    assert_resumes_everywhere("runs", steps=[2], without=TIMED_TAGS, **run)
    train_until(2, "run", **run)
    assert os.path.getsize("run/model/model_last.pth") < os.path.getsize("base/model.safetensors")
    save_tiny("base", "llama", seed=1)
    with pytest.raises(ConfigError, match="Cannot resume.*frozen weights that came from '.*base'"):
        train("run", resume=True, **run)


def test_a_backbone_that_a_hook_thaws_is_saved_and_resumed():
    save_tiny("base", "llama")
    run = text_run(lora=dict(r=2)) | dict(hooks=hooks(dict(type=ThawNorm)))
    straight = assert_resumes_everywhere("runs", steps=[1, 4], **run)
    assert [key for key in weights(straight) if "norm" in key] == ["model.base_model.model.model.norm.weight"]


def test_a_run_that_was_stored_in_bfloat16_resumes_onto_float32_weights():
    save_tiny("base", "llama")
    train_until(2, "run", **text_run(dtype="bfloat16", float32_weights=False))
    trainer = train("run", resume=True, **text_run(dtype="bfloat16"))
    assert trainer.global_step == 6 and {value.dtype for value in weights(trainer).values()} == {torch.float32}


def test_flops_count_the_head_and_allow_for_frozen_weights():
    save_tiny("base", "llama")
    lengths, flops = [3, 17, 9, 24, 5, 12], {}
    for name, model in dict(full={}, frozen=dict(freeze=["proj", "embed"])).items():
        reporting = hooks(dict(type="SequencePackingPadding", every_n=3, run_at_start=False))
        train(name, **text_run(**model), epoch=1, hooks=reporting)
        flops[name] = 3 * rows(name)[-1]["SequencePackingPadding/flops_per_step"]
    products = 2 * (2 * 32 * 16 * 6 + 6 * 32 * 24) * sum(lengths) + 2 * 32 * 400 * (sum(lengths) - 6)
    attention = 2 * 4 * 32 * sum(length**2 for length in lengths)
    assert flops == pytest.approx(dict(full=3 * (products + attention), frozen=2 * products + 3 * attention), rel=0.01)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_a_tied_head_is_merged_into_the_head_alone():
    import transformers

    save_tiny("base", "llama")
    trainer = train("run", **text_run(lora=dict(r=2, target_modules=["lm_head"])))
    assert main(["export", "run", "tuned"]) == 0 and Path("tuned/tokenizer.json").exists()
    ids, tuned = torch.arange(9)[None], transformers.AutoModelForCausalLM.from_pretrained("tuned")
    torch.testing.assert_close(tuned(ids).logits, trainer.module.model(ids).logits, atol=1e-4, rtol=1e-4)


def image_run(**model):
    """An Energon folder in which most chats have no image, so some ranks see none in a step."""
    encoder = dict(processor="base")
    data = dict(train=dict(type="EnergonDataset", path="data", encoder=encoder), packing=dict(capacity=50))
    model = dict(type="HuggingFaceVisionLanguageModel", pretrained="base", **model)
    answers = dict(type="GeneratedAnswers", every_n=1, samples=2, max_new_tokens=3)
    data |= dict(val=data["train"], allow_overlap=True)
    return dict(
        model=model,
        data=data,
        batch_size=2,
        optimizer=ADAMW,
        epoch=1,
        hooks=hooks(answers, dict(type="AnswerEvaluator")),
    )


def on_ranks(folder, strategy, model):
    run = image_run(**model) | dict(parallel=dict(strategy=strategy))
    train_until(1, folder, **run)
    return weights(train(folder, resume=True, **run))


def on_ranks_each_way(models):
    return {(way, n): on_ranks(f"{way}{n}", way, model) for way in ("ddp", "fsdp2") for n, model in enumerate(models)}


def test_images_and_text_alone_train_alike_on_one_rank_ddp_and_fsdp2():
    save_tiny("base", "llava")
    os.makedirs("data/.nv-meta")
    members = [(f"{n}.json", json.dumps(dict(q="a cat?", a="yes " * n)).encode()) for n in range(1, 9)]
    write_tar("data/a.tar", sorted([*members, *((f"{n}.png", image_bytes(picture(n))) for n in (2, 5))]))
    fields = dict(image="png", context="json[q]", answers="json[a]")
    meta = {
        ".info.json": dict(shard_counts={"a.tar": 8}),
        "split.yaml": dict(split_parts=dict(train=["a.tar"])),
        "dataset.yaml": dict(sample_type=dict(__class__="VQASample"), field_map=fields),
    }
    for name, content in meta.items():
        Path("data/.nv-meta", name).write_text(json.dumps(content))
    models = [{}, dict(lora=dict(r=2))]
    alone = [weights(train(f"alone{n}", **image_run(**model))) for n, model in enumerate(models)]
    for (_, n), result in run_ranks(2, on_ranks_each_way, models, timeout=200)[0].items():
        assert_same(result, alone[n], 1e-4)
