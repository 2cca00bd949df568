"""DPO: the forms of its records, its maths beside a plain implementation and TRL, and the four promises."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from pimm.datasets.multimodal import PreferenceEncoder, PreferenceSample
from pimm.models.sequence import HuggingFaceDPO
from pimm.tasks.language.encoders.joining import split_sequences
from pimm.tasks.language.encoders.records import parse_record
from pimm.tasks.language.models import dpo
from pimm.utils.errors import ConfigError
from tests.support import assert_same, hooks, rows, run_ranks, train, train_until, weights
from tests.tasks.language.language import CHATML, hf_tokenizer, picture
from tests.tasks.language.pretrained import save_tiny

LORA = dict(r=2, target_modules=["q_proj", "v_proj", "up_proj"])
LORA_AND_ROWS = dict(LORA, use_dora=True, modules_to_save=["input_layernorm"], trainable_token_indices=[4, 5])


def turn(role, content):
    return dict(role=role, content=content)


ASKED, GOOD, BAD = turn("user", "a cat?"), turn("assistant", "yes a cat"), turn("assistant", "no")
RECORDS = [
    dict(
        prompt=[turn("user", "is it a cat? " * (1 + n % 3))],
        chosen=[turn("assistant", "yes " * (n % 4) + "cat")],
        rejected=[turn("assistant", f"a dog {n}")],
    )
    for n in range(12)
]


def sample_of(record):
    return parse_record(record, "", "<image>", None)


def sides(record):
    encoder = PreferenceEncoder(hf_tokenizer(CHATML))
    decode = encoder.tokenizer.decode
    return [
        (decode(s.tokens), decode(s.labels[s.labels >= 0])) for s in split_sequences(encoder.prepare(sample_of(record)))
    ]


@pytest.mark.parametrize(
    "record",
    [
        dict(chosen=[ASKED, GOOD], rejected=[ASKED, BAD]),
        dict(prompt="a cat?", chosen=[ASKED, GOOD], rejected=[ASKED, BAD], messages=[ASKED, GOOD]),
        dict(prompt="a cat?", chosen=[GOOD], rejected=[BAD]),
        dict(
            conversations=[{"from": "human", "value": "a cat?"}],
            chosen={"from": "gpt", "value": "yes a cat"},
            rejected=BAD,
        ),
        dict(question="a cat?", system="", chosen="yes a cat", rejected="no"),
        dict(instruction="a cat?", input="", chosen="yes a cat", rejected="no"),
    ],
)
def test_every_form_of_a_pair_gives_the_same_tokens(record):
    expected = sides(dict(prompt=[ASKED], chosen=[GOOD], rejected=[BAD]))
    assert sides(record) == expected
    assert [supervised for _, supervised in expected] == ["yes a cat<|im_end|>\n", "no<|im_end|>\n"]


def test_plain_texts_get_no_template():
    expected = [("<s>it is a cat", " a cat</s>"), ("<s>it is yes", " yes</s>")]
    assert sides(dict(prompt="it is", chosen=" a cat", rejected=" yes")) == expected
    assert sides(dict(chosen="it is a cat", rejected="it is yes")) == expected


def test_a_long_pair_is_cut_on_both_sides_or_dropped():
    encoder = PreferenceEncoder(hf_tokenizer())
    pair = encoder.prepare(PreferenceSample(prompt="a" * 5, chosen="b" * 40, rejected="c" * 3))
    assert [size.tokens for size in encoder.truncate(pair, 30).sequence_sizes] == [21, 9]
    assert encoder.truncate(pair, 8) is None


def disturb(module):
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)


def gradient_of(module, loss):
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, trained)])


def plain_log_prob(model, sequence):
    inputs = {key: row[None] for key, row in sequence.token_inputs.items()} | sequence.image_inputs
    logits = model(input_ids=sequence.tokens[None], **inputs).logits[0]
    return -functional.cross_entropy(logits, sequence.labels, reduction="sum")


@pytest.mark.parametrize("lora", [LORA_AND_ROWS, None], ids=["lora", "full"])
@pytest.mark.parametrize("family", ["llama", "idefics3"])
def test_the_loss_starts_at_ln_2_and_follows_the_formula_packed_or_padded(family, lora):
    base = save_tiny("base", family)
    encoder = PreferenceEncoder(processor=base)
    samples = [sample_of(record) for record in RECORDS[:4]]
    if family != "llama":
        samples[1].images = [picture(1, 20, 12)]
    pairs = [encoder.prepare(sample) for sample in samples]
    model = HuggingFaceDPO(base, beta=0.3, lora=lora)
    reference = HuggingFaceDPO(base).model
    assert model(encoder.collate_packs([pairs]))["loss"].item() == pytest.approx(math.log(2), abs=1e-4)

    disturb(model)
    rewards = [
        [0.3 * (plain_log_prob(model.model, s) - plain_log_prob(reference, s)) for s in split_sequences(pair)]
        for pair in pairs
    ]
    margins = torch.stack([chosen - rejected for chosen, rejected in rewards])
    expected = -functional.logsigmoid(margins).mean() + 0 * sum(p.sum() for p in model.parameters())
    gradient = gradient_of(model, expected)
    for batch in (encoder.collate_packs([pairs[:3], pairs[3:]]), encoder(pairs)):
        outputs = model(batch)
        ours = (
            outputs["loss"],
            gradient_of(model, outputs["loss"]),
            outputs["reward_margin"],
            outputs["reward_accuracy"],
        )
        theirs = expected, gradient, margins.mean(), (margins > 0).float().mean()
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)
        assert outputs["loss_count"] == 4


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
@pytest.mark.parametrize("form", ["chat", "text"])
def test_the_loss_and_the_gradients_are_those_of_trl(form, lora):
    trl = pytest.importorskip("trl", reason="TRL comes with the bench extra")
    import datasets
    import peft

    base = save_tiny("base", "llama")
    records = RECORDS[:4]
    if form == "text":
        records = [{key: " " + turns[0]["content"].strip() for key, turns in record.items()} for record in records]
    arguments = trl.DPOConfig("trl", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none")
    adapter = lora and peft.LoraConfig(**lora)
    theirs = trl.DPOTrainer(
        base, args=arguments, train_dataset=datasets.Dataset.from_list(records), peft_config=adapter
    )
    ours = HuggingFaceDPO(base, beta=0.3, lora=lora)
    disturb(ours)
    theirs.model.load_state_dict(ours.model.state_dict())
    their_loss = theirs.compute_loss(theirs.model.train(), theirs.data_collator(list(theirs.train_dataset)))
    encoder = PreferenceEncoder(base)
    loss = ours(encoder.collate_packs([[encoder.prepare(sample_of(record)) for record in records]]))["loss"]
    assert abs(loss - math.log(2)) > 0.01
    torch.testing.assert_close(
        (loss, gradient_of(ours, loss)), (their_loss, gradient_of(theirs.model, their_loss)), atol=1e-4, rtol=1e-3
    )


def run_of(**model):
    pairs = dict(
        type="JsonConversations",
        path="pairs.jsonl",
        holdout=0.2,
        encoder=dict(type="PreferenceEncoder", tokenizer="base"),
    )
    return dict(
        model=dict(type="HuggingFaceDPO", pretrained="base", **model),
        data=dict(train=pairs, val=dict(pairs, held_out=True), packing=dict(capacity=160)),
        batch_size=2,
        optimizer=dict(type="AdamW", lr=0.003, eps=1e-3),
        hooks=hooks(dict(type="PreferenceEvaluator")),
    )


@pytest.fixture
def files():
    save_tiny("base", "llama")
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))


def test_the_reference_is_scored_once_and_a_resume_is_exact_even_without_the_cache(files, monkeypatch):
    rebuilt = []
    rebuild = dpo._rebuild
    monkeypatch.setattr(dpo, "_rebuild", lambda *arguments: rebuilt.append(1) or rebuild(*arguments))
    straight = train("straight", **run_of())
    logged = rows("straight")
    assert next(value for tag, value in logged[0].items() if tag.endswith("/loss")) == pytest.approx(math.log(2))
    assert logged[-1]["val/reward_accuracy"] == 1 and logged[-1]["val/reward_margin"] > 0
    for name in ("cached", "lost", "changed"):
        train_until(1, name, **run_of())
    assert_same(train("cached", resume=True, **run_of()), straight)
    assert not rebuilt
    shutil.rmtree(".cache")
    assert_same(train("lost", resume=True, **run_of()), straight)
    assert len(rebuilt) == 1
    shutil.rmtree(".cache")
    save_tiny("base", "llama", seed=1)
    with pytest.raises(ConfigError, match="reference, has changed"):
        train("changed", resume=True, **run_of())


def on_ranks(models):
    results = {}
    for strategy in ("ddp", "fsdp2"):
        for number, model in enumerate(models):
            run = run_of(**model) | dict(parallel=dict(strategy=strategy), epoch=1)
            results[strategy, number] = weights(train(f"{strategy}{number}", **run))
    return results


def test_ranks_and_accumulation_change_nothing(files):
    models = [{}, dict(lora=LORA)]
    alone = [weights(train(f"alone{n}", **run_of(**model), epoch=1)) for n, model in enumerate(models)]
    accumulated = run_of(lora=LORA, gradient_checkpointing=True) | dict(
        batch_size=1, gradient_accumulation_steps=2, epoch=1
    )
    assert_same(weights(train("accumulated", **accumulated)), alone[1], 1e-4)
    for (_, number), result in run_ranks(2, on_ranks, models, timeout=200)[0].items():
        assert_same(result, alone[number], 1e-4)


def test_mismatches_are_named(files):
    with pytest.raises(ConfigError, match="lora_dropout"):
        HuggingFaceDPO("base", lora=dict(lora_dropout=0.1))
    with pytest.raises(ConfigError, match="must be a HuggingFaceDPO"):
        train("run", **run_of() | dict(model=dict(type="HuggingFaceCausalLM", pretrained="base")))
    with pytest.raises(ValueError, match="needs chosen and rejected"):
        PreferenceEncoder("base").prepare(sample_of(dict(messages=[ASKED, GOOD])))
    with pytest.raises(ValueError, match="needs both chosen and rejected"):
        sample_of(dict(prompt="a", chosen="b"))
