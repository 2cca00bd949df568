"""The merged export, the adapter and the model in training give the same logits."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from pimm.datasets.multimodal import ConversationSample, MultiModalTaskEncoder
from pimm.models.sequence import HuggingFaceCausalLM
from pimm.utils.errors import ConfigError
from pimm.utils.records import recording
from tests.tasks.language.language import CHATML, hf_tokenizer
from tests.tasks.language.pretrained import TEXT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.arange(3, 280, 9)[None]
STOP = 5


def save_base(tied=True, untrained_stop=False, folder="base", vocab_size=None):
    import transformers

    torch.manual_seed(0)
    tokenizer = hf_tokenizer(CHATML)
    sizes = TEXT | dict(vocab_size=vocab_size or len(tokenizer), tie_word_embeddings=tied, intermediate_size=64)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    if untrained_stop:
        model.lm_head.weight.data[-40:] = model.lm_head.weight.data[STOP].clone()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def chats(encoder, text="yes"):
    turns = ([dict(role="user", content=f"{n}?"), dict(role="assistant", content=text)] for n in range(4))
    return encoder([ConversationSample(messages=messages) for messages in turns])


def fit(model, batch, steps=3, lr=0.01):
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(batch)["loss"]
        loss.backward()
        optimizer.step()
    return loss.item()


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits


def load(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def exported(model, arguments, encoder, folder, adapter=False):
    """As `pimm export` does it: a new model gets the state, and writes itself."""
    fresh = HuggingFaceCausalLM(**arguments)
    fresh.load_state_dict(model.state_dict())
    Path(folder).mkdir()
    fresh.export(Path(folder), adapter, encoder)
    return folder


def assert_exports_agree(text="yes", added_tokens=(), pretrained="base", **arguments):
    import peft

    encoder = MultiModalTaskEncoder("base", added_tokens=added_tokens)
    arguments |= dict(pretrained=pretrained, encoder=encoder)
    model = HuggingFaceCausalLM(**arguments)
    before = logits(model.model)
    fit(model.train(), chats(encoder, text))
    expected = logits(model.model)
    assert (expected - before).abs().max() > 0.1
    merged = load(exported(model, arguments, encoder, f"{pretrained}-merged"))
    base = load("base")
    base.resize_token_embeddings(merged.config.vocab_size, mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(base, exported(model, arguments, encoder, f"{pretrained}-adapter", True))
    torch.testing.assert_close(logits(merged), expected, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(logits(adapted), expected, atol=2e-4, rtol=1e-4)
    return model


OPTIONS = {
    "all linear": dict(target_modules="all-linear", use_rslora=True, rank_pattern=dict(q_proj=3)),
    "dora": dict(use_dora=True),
    "pissa": dict(init_lora_weights="pissa_niter_2"),
    "olora": dict(init_lora_weights="olora"),
    "embeddings": dict(target_modules=["q_proj", "embed_tokens"]),
    "head": dict(target_modules=["lm_head"]),
    "both ends": dict(target_modules=["q_proj", "embed_tokens", "lm_head"]),
    "both ends tied": dict(target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True),
    "token rows": dict(trainable_token_indices=[4, STOP]),
    "saved head": dict(modules_to_save=["lm_head", "norm"]),
    "saved embeddings": dict(modules_to_save=["embed_tokens"]),
    "saved ends tied": dict(modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True),
}


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("option", OPTIONS)
def test_every_lora_option_exports_the_model_that_was_trained(option, tied):
    save_base(tied)
    assert_exports_agree(lora=dict(r=2, **OPTIONS[option]))


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_added_tokens_grow_the_embeddings_and_train_and_their_adapter_goes_on(tied):
    save_base(tied)
    arguments = dict(text="<plan>yes", added_tokens=["<plan>", "</plan>"])
    model = assert_exports_agree(lora=dict(r=2), **arguments)
    merged = load("base-merged")
    for layer in (merged.get_input_embeddings(), merged.get_output_embeddings()):
        assert len(layer.weight) == len(hf_tokenizer()) + 2 and not layer.weight[-1].equal(layer.weight[-2])
    assert merged.config.tie_word_embeddings == tied
    assert sum(value.numel() for value in model.state_dict().values()) < merged.lm_head.weight.numel() / 2
    assert_exports_agree(lora={}, pretrained="base-adapter", **arguments)
    whole = HuggingFaceCausalLM("base", encoder=dict(tokenizer="base-merged"))
    assert whole.vocabulary_size == merged.config.vocab_size
    with pytest.raises(ConfigError, match=f"embeddings have {len(hf_tokenizer())} rows.*added_tokens"):
        HuggingFaceCausalLM("base")(chats(MultiModalTaskEncoder("base-merged"), "<plan>yes"))


def test_lora_learns_to_stop_at_a_token_that_the_base_never_saw():
    save_base(untrained_stop=True, vocab_size=400)
    encoder = MultiModalTaskEncoder("base")
    lora = dict(r=8, target_modules="all-linear")
    blind, seeing = (
        fit(HuggingFaceCausalLM("base", lora=lora, encoder=e), chats(encoder), 60) for e in (None, encoder)
    )
    assert seeing < 0.2 < 1.5 < blind
    save_base()
    assert (
        HuggingFaceCausalLM("base", lora=lora, encoder=encoder).model.peft_config["default"].trainable_token_indices
        is None
    )


def test_an_adapter_as_pretrained_trains_on_or_is_merged():
    save_base()
    first = logits(assert_exports_agree(lora=dict(r=2)).model)
    for lora in (dict(r=2, lora_dropout=0.1), None):
        model = HuggingFaceCausalLM("base-adapter", lora=lora)
        torch.testing.assert_close(logits(model.model), first, atol=2e-4, rtol=1e-4)
        assert all(parameter.requires_grad for parameter in model.parameters()) == (lora is None)
    with pytest.raises(ConfigError, match="r=4, but pretrained is an adapter with r=2"):
        HuggingFaceCausalLM("base-adapter", lora=dict(r=4))


@pytest.mark.parametrize(("quantize", "error"), [("4bit", 0.5), ("8bit", 0.05)])
def test_an_adapter_from_a_quantized_base_is_merged_into_the_full_one(quantize, error):
    import peft

    save_base()
    encoder = MultiModalTaskEncoder("base")
    arguments = dict(pretrained="base", lora=dict(r=2, target_modules="all-linear"), quantize=quantize)
    model = HuggingFaceCausalLM(**arguments)
    assert fit(model, chats(encoder), 1) > fit(model, chats(encoder), 5) + 1
    assert all("lora_" in key for key in model.state_dict().keys() - {"pretrained_source"})
    merged = logits(load(exported(model, arguments, encoder, "merged")))
    adapted = peft.PeftModel.from_pretrained(load("base"), exported(model, arguments, encoder, "adapter", True))
    torch.testing.assert_close(merged, logits(adapted), atol=2e-4, rtol=1e-4)
    assert 0 < (merged - logits(model.model)).norm() < error * merged.norm()
    with pytest.raises(ConfigError, match="parallel.tensor=2 cannot split"):
        model.tensor_plan(2)


def test_the_export_has_the_bases_files_as_they_were_in_training():
    def export(folder):
        Path(folder).mkdir()
        with recording(records):
            encoder = MultiModalTaskEncoder("base")
            HuggingFaceCausalLM("base", config=dict(attention_dropout=0.25)).export(Path(folder), encoder=encoder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}

    save_base()
    records = {}
    Path("base/generation_config.json").write_text(
        json.dumps(dict(eos_token_id=2, temperature=0.9, repetition_penalty=1.1))
    )
    before = export("before")
    assert (
        json.loads(before["generation_config.json"]).items()
        >= dict(eos_token_id=[2, STOP], repetition_penalty=1.1).items()
    )
    for name, old, new in (
        ("chat_template.jinja", "\n", ":"),
        ("config.json", "1e-06", "0.1"),
        ("generation_config.json", "1.1", "2.0"),
    ):
        assert old in Path("base", name).read_text()
        Path("base", name).write_text(Path("base", name).read_text().replace(old, new))
    assert export("after") == before
    grown = hf_tokenizer()
    grown.add_tokens(["<new>"])
    grown.save_pretrained("base")
    with pytest.raises(ConfigError, match="vocabulary of .*base has changed"):
        export("refused")


def test_a_run_keeps_the_commit_of_its_revision_and_the_tokenizer_follows(monkeypatch):
    for commit, tied in (("a" * 40, True), ("b" * 40, False)):
        save_base(tied, folder=f"hub/models--some--model/snapshots/{commit}")
    Path(f"hub/models--some--model/snapshots/{'a' * 40}/chat_template.jinja").write_text("old" + CHATML)
    refs = Path("hub/models--some--model/refs")
    refs.mkdir()
    (refs / "v1").write_text("a" * 40)
    (refs / "main").write_text("b" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    records = {}
    for _ in range(2):
        with recording(records):
            model = HuggingFaceCausalLM("some/model", revision="v1", lora=dict(r=2))
            assert model.transformer.config.tie_word_embeddings
            assert MultiModalTaskEncoder("some/model").chat.template().startswith("old")
        shutil.copy(refs / "main", refs / "v1")
    model.export(Path("."), adapter=True)
    assert json.loads(Path("adapter_config.json").read_text())["revision"] == "a" * 40


def test_a_stop_that_is_no_token_is_exported_as_a_string():
    import transformers

    save_base()
    encoder = MultiModalTaskEncoder(hf_tokenizer(), multimodal_sample_config=dict(stop_string="###"))
    HuggingFaceCausalLM("base").export(Path("."), encoder=encoder)
    assert transformers.GenerationConfig.from_pretrained(".").stop_strings == ["###"]
