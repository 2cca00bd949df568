from dataclasses import replace

import pytest
import torch

from pimm.datasets.multimodal import TextSample, TokenCollator, TwoStreamCollator
from pimm.models.sequence import HuggingFaceCausalLM, SmallTwoStreamModel, SmallVisionLanguageModel
from pimm.tasks.language.encoders.joining import join_sequences
from pimm.utils.errors import ConfigError
from tests.tasks.language.language import Tokens, byte_encoder, gradients, mixed_samples

SIZES = dict(vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=4, initializer_range=0.3)
LLAMA = dict(model_type="llama", intermediate_size=24, num_key_value_heads=2, **SIZES)
GPT2 = dict(model_type="gpt2", n_positions=40, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, **SIZES)
MISTRAL = {**LLAMA, "model_type": "mistral", "sliding_window": 6}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def vision_model():
    return SmallVisionLanguageModel(259, width=16, heads=4, kv_heads=2, tile_size=4, patch_size=2)


def case(name, multiple):
    if name == "ours":
        encoder = byte_encoder(pad_to_multiple_of=multiple)
        return vision_model(), encoder, [encoder.encode_sample(sample) for sample in mixed_samples()]
    config = dict(llama=LLAMA, gpt2=GPT2, mistral=MISTRAL)[name]
    collator = TokenCollator(pad_to_multiple_of=multiple)
    return HuggingFaceCausalLM(config=config), collator, [collator.prepare(s) for s in Tokens([9, 30, 2, 17, 8])]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["ours", "llama", "gpt2", "mistral"])
@pytest.mark.parametrize("multiple", [1, 8])
def test_packed_padded_and_one_by_one_give_the_same_loss_and_gradients(name, multiple):
    model, collate, samples = case(name, multiple)
    packed = gradients(model, collate.collate_packs([samples[:3], samples[3:]]))
    assert_close(packed, gradients(model, collate(samples)))
    counts = torch.stack([sample.loss_mask.sum() for sample in samples])
    losses, grads = zip(*(gradients(model, collate([sample])) for sample in samples), strict=True)
    assert_close(packed, (counts @ torch.stack(losses) / counts.sum(), counts @ torch.stack(grads) / counts.sum()))
    assert model(collate.collate_packs([samples]))["loss_count"] == counts.sum()


@pytest.mark.parametrize("name", ["ours", "llama", "gpt2"])
def test_changing_one_sample_changes_no_others_logits(name):
    model, collate, samples = case(name, 1)
    tokens = samples[1].tokens
    changed = replace(samples[1], tokens=torch.where(tokens >= 0, 3, tokens), images=-samples[1].images)
    batches = [collate.collate_packs([[samples[0], second, *samples[2:]]]) for second in (samples[1], changed)]
    before, after = (model.eval()(batch)["logits"][0].split(batch["layout"].lengths) for batch in batches)
    assert [torch.equal(a, b) for a, b in zip(before, after, strict=True)] == [True, False, True, True, True]


@pytest.mark.parametrize("config", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_the_wrapper_gives_hugging_faces_own_loss_and_leaves_the_model_usable(config):
    import transformers

    HuggingFaceCausalLM(config=config).model.save_pretrained("saved")
    plain = transformers.AutoModelForCausalLM.from_pretrained("saved")
    wrapped = HuggingFaceCausalLM("saved", gradient_checkpointing=True)
    ids, collator = Tokens([12])[0]["input_ids"], TokenCollator()
    loss, grads = gradients(wrapped, collator.collate_packs([[collator.prepare({"input_ids": ids})] * 2]))
    expected = plain(ids[None], labels=ids[None]).loss
    assert_close(
        (loss, grads),
        (expected, torch.cat([g.flatten() for g in torch.autograd.grad(expected, [*plain.parameters()])])),
    )
    options = dict(attention_mask=(torch.arange(12) > 2)[None].long(), max_new_tokens=4, pad_token_id=0)
    assert torch.equal(wrapped.eval().model.generate(ids[None], **options), plain.generate(ids[None], **options))


def test_models_that_cannot_isolate_samples_are_refused():
    import transformers

    bloom = dict(model_type="bloom", **SIZES)
    with pytest.raises(ConfigError, match="cannot keep the samples of a pack apart.*packed=False"):
        HuggingFaceCausalLM(config=bloom)
    leaky = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA))
    leaky.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output + 1e-9 * output.roll(1, 1))
    with pytest.raises(ConfigError, match="depend on the other's tokens"):
        HuggingFaceCausalLM(leaky)
    padded_only, collator = HuggingFaceCausalLM(config=bloom, packed=False), TokenCollator()
    samples = [collator.prepare(sample) for sample in Tokens([4, 6])]
    assert padded_only(collator(samples))["loss"].isfinite()
    with pytest.raises(ConfigError, match="packed=False"):
        padded_only(collator.collate_packs([samples]))


def test_mismatches_with_the_data_are_named():
    with pytest.raises(ConfigError, match="num_image_embeddings_per_tile=5, but the model makes 4"):
        vision_model()(byte_encoder(num_image_embeddings_per_tile=5)(mixed_samples()))
    model = HuggingFaceCausalLM(config=GPT2)
    with pytest.raises(ConfigError, match="no tokens.*TokenCollator"):
        model({"input_ids": torch.ones(2, 3)})
    with pytest.raises(ConfigError, match="text only"):
        model(byte_encoder()(mixed_samples()))
    with pytest.raises(ConfigError, match="41 tokens, but the model has 40 positions"):
        model(TokenCollator()([Tokens([41])[0]]))


def test_rounding_may_reach_past_the_models_last_position():
    model, collator = HuggingFaceCausalLM(config=GPT2), TokenCollator(pad_to_multiple_of=64)
    samples = [collator.prepare(sample) for sample in Tokens([40, 3])]
    assert_close(gradients(model, collator.collate_packs([samples])), gradients(model, collator(samples)))


def test_images_reach_their_own_places():
    model, encoder, samples = case("ours", 1)
    batch = encoder(samples)
    batch["media"].requires_grad_()
    first_letter = model.eval()(batch)["logits"][2, 18]  # "b", between this sample's two images.
    (gradient,) = torch.autograd.grad(first_letter.sum(), batch["media"])
    assert gradient.flatten(1).any(1).tolist() == [False] + [True] * 4 + [False] * 5


def test_a_batch_without_images_or_labels_gives_every_parameter_a_zero_gradient():
    batch = byte_encoder()([TextSample(text="a")])
    loss, grads = gradients(vision_model(), batch | {"loss_mask": 0 * batch["loss_mask"]})
    assert loss == 0 and not grads.any()


def test_an_answer_is_correct_if_all_its_tokens_are():
    model, collator = vision_model().eval(), TokenCollator()
    tokens = torch.arange(6)
    best = model(collator([{"tokens": tokens}]))["logits"][0].argmax(-1)
    one_wrong, unasked = best + (tokens == 2), torch.full((6,), -100)
    samples = [collator.prepare({"tokens": tokens, "labels": labels}) for labels in (best, one_wrong, unasked, best)]
    for batch in (collator(samples), collator.collate_packs([samples])):
        assert (model(batch)["answers"], model(batch)["correct_answers"]) == (3, 2)


def test_compiled_gives_the_same():
    model, encoder, samples = case("ours", 1)
    batch = encoder.collate_packs([samples])
    assert_close(gradients(torch.compile(model, backend="eager"), batch), gradients(model, batch))


def test_two_stream_model_gives_the_same_together_and_alone():
    model, collate = SmallTwoStreamModel(50, channels=3, width=16, kv_heads=2), TwoStreamCollator()
    samples = [
        dict(und_tokens=[1, 2, 3], vision=torch.randn(5, 3), action=torch.randn(2, 3)),
        dict(und_tokens=[], vision=torch.randn(140, 3)),
        dict(und_tokens=[4] * 9, sound=torch.randn(3, 3)),
    ]
    counts = torch.tensor([4.0, 70, 2])
    losses, grads = zip(*(gradients(model, collate([sample])) for sample in samples), strict=True)
    expected = (counts @ torch.stack(losses) / 76, counts @ torch.stack(grads) / 76)
    assert_close(gradients(model, collate(samples)), expected)
    outputs = model(collate(samples))
    names = ("und", "gen", "vision", "action", "sound", "padded")
    assert [outputs[f"{name}_token_length"] for name in names] == [12, 150, 145, 2, 3, 128 + 256]


LONG_ROPE = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0, 1.0], long_factor=[4.0, 40.0])
UNPACKABLE = LLAMA | dict(model_type="lfm2", layer_types=["conv", "full_attention"])


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    "config",
    [
        LLAMA | dict(model_type="phi3", pad_token_id=0, original_max_position_embeddings=12, rope_parameters=LONG_ROPE),
        LLAMA | dict(max_position_embeddings=12, rope_parameters=dict(rope_type="dynamic", rope_theta=1e2, factor=4.0)),
    ],
    ids=["longrope", "dynamic"],
)
def test_a_samples_logits_do_not_depend_on_the_length_of_its_neighbours(config, packed):
    import transformers

    model = HuggingFaceCausalLM(config=config, packed=packed).eval()
    collator = TokenCollator()
    samples = [collator.prepare(sample) for sample in Tokens([9, 30, 12, 17])]
    batch = collator.collate_packs([samples]) if packed else collator(samples)
    logits = model(batch)["logits"]
    by_sample = logits[0].split(batch["layout"].lengths) if packed else logits
    for sample, ours in zip(samples, by_sample, strict=True):
        fresh = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
        fresh.load_state_dict(model.model.state_dict())
        assert_close(ours[: len(sample.tokens)], fresh(sample.tokens[None]).logits[0])


def test_a_model_that_cannot_be_packed_runs_a_pack_in_few_more_positions_than_it_has():
    model = HuggingFaceCausalLM(config=UNPACKABLE, packed=None)
    collator = TokenCollator()
    samples = [collator.prepare(sample) for sample in Tokens([8] * 10 + [256, 40, 50] + [7] * 20)]
    padded = gradients(model, collator(samples))
    positions = []
    model.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: positions.append(inputs[0].numel()))
    assert_close(gradients(model, collator.collate_packs([samples])), padded)
    assert sum(positions) <= 1.5 * sum(len(sample.tokens) for sample in samples)


def test_the_sequences_of_a_sample_compute_their_shared_prefix_once():
    model = HuggingFaceCausalLM(config=MISTRAL)
    collator = TokenCollator()
    rows = [[1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 9, 9], [1, 2, 3, 9], [1, 2, 3, 9, 4, 4]]
    sequences = [collator.prepare({"input_ids": row}) for row in rows]
    apart = gradients(model, collator(sequences))
    positions = []
    model.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: positions.append(inputs[0].numel()))
    batch = collator.collate_packs([[join_sequences(sequences[:3]), sequences[3]]])
    assert_close(gradients(model, batch), apart)
    assert positions == [8 + 2 + 0 + 6] and model.eval()(batch)["answers"] == 2


@pytest.mark.slow
def test_a_compiled_pretrained_model_is_not_compiled_again_for_each_pack():
    graphs = []
    model = HuggingFaceCausalLM(config=LLAMA | dict(num_hidden_layers=1))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    collator = TokenCollator()
    counts = []
    for lengths in ([9, 30], [5, 12, 7], [8, 3, 21, 4], [17, 6]):
        batch = collator.collate_packs([[collator.prepare(sample) for sample in Tokens(lengths)]])
        assert_close(gradients(compiled, batch), gradients(model, batch))
        counts.append(len(graphs))
    assert counts[0] > 0 and counts[1] == counts[-1]
