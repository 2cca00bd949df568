import json
from pathlib import Path

import pytest
import torch

from pimm.datasets.multimodal import ConversationSample, MultiModalTaskEncoder, VQASample
from pimm.datasets.sources import JsonConversations
from pimm.models.sequence import HuggingFaceVisionLanguageModel
from pimm.utils.errors import ConfigError
from tests.tasks.language.language import byte_encoder, gradients, mixed_samples, picture
from tests.tasks.language.pretrained import FAMILIES, TEXT, VISION, downloaded, image_samples, tiny


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def assert_as_in_transformers(model, plain, encoder):
    """Tokens, pixels and loss of a chat about two images, alone and as a pack."""
    images = [picture(1, 30, 14), picture(2, 12, 20)]
    texts = [{"type": "text", "text": text} for text in ("Look.", "Which is a cat?", "The first.")]
    question = [texts[0], *({"type": "image", "image": image} for image in images), texts[1]]
    messages = [dict(role="user", content=question), dict(role="assistant", content=texts[2:])]
    sample = encoder.prepare(ConversationSample(messages=messages))
    inputs = encoder.processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    assert torch.equal(sample.tokens, inputs["input_ids"][0])
    assert torch.equal(sample.image_inputs["pixel_values"], inputs["pixel_values"])
    answer = encoder.tokenizer.decode(sample.labels[sample.labels >= 0]).strip()
    assert answer in ("The first.<|im_end|>", "The first.<end_of_utterance>")
    with torch.no_grad():
        expected = plain(**inputs, labels=sample.labels.roll(1)[None]).loss
        assert_close(model(encoder([sample]))["loss"], expected)
        assert_close(model(encoder.collate_packs([[sample, sample]]))["loss"], expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_pixels_and_loss_are_those_of_transformers(family):
    import transformers

    config, processor = tiny(family)
    model = HuggingFaceVisionLanguageModel(config=config, packed=True)
    plain = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**config))
    plain.load_state_dict(model.model.state_dict())
    assert_as_in_transformers(model, plain, MultiModalTaskEncoder(processor=processor))


@pytest.mark.slow
def test_the_real_smolvlm():
    import transformers

    folder = downloaded("HuggingFaceTB/SmolVLM-256M-Instruct", "model.safetensors")
    encoder = MultiModalTaskEncoder(processor=dict(type="AutoProcessor", name=folder, size=dict(longest_edge=512)))
    model = HuggingFaceVisionLanguageModel(folder, packed=True)
    plain = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    assert_as_in_transformers(model, plain, encoder)
    samples = [encoder.prepare(sample) for sample in image_samples()[:2]]
    packed, padded = (gradients(model, batch)[1] for batch in (encoder.collate_packs([samples]), encoder(samples)))
    assert (packed - padded).norm() < 1e-3 * padded.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_padded_and_one_by_one_give_the_same_gradients(family):
    config, processor = tiny(family)
    model = HuggingFaceVisionLanguageModel(config=config, packed=True)
    encoder = MultiModalTaskEncoder(processor=processor, pad_to_multiple_of=8)
    samples = [encoder.prepare(sample) for sample in image_samples()]
    batch = encoder.collate_packs([samples[:2], samples[2:]])
    assert batch["layout"].image_positions == (batch["tokens"] == processor.image_token_id).sum() > 0
    packed = gradients(model, batch)
    assert_close(packed, gradients(model, encoder(samples)))
    counts = torch.stack([sample.loss_mask.sum() for sample in samples])
    losses, grads = zip(*(gradients(model, encoder([sample])) for sample in samples), strict=True)
    assert_close(packed, (counts @ torch.stack(losses) / counts.sum(), counts @ torch.stack(grads) / counts.sum()))


def test_a_model_that_cannot_be_packed_says_so_and_trains_padded(caplog):
    """Gemma 3 lets the tokens of an image see one another, which causal packed attention does not."""
    text = TEXT | dict(head_dim=8, layer_types=["full_attention"] * 2)
    config = dict(model_type="gemma3", text_config=text, vision_config=VISION, mm_tokens_per_image=4)
    HuggingFaceVisionLanguageModel(config=config)
    assert "cannot keep the samples of a pack apart" in caplog.text and "trains on padded batches" in caplog.text
    config, processor = tiny("qwen2_5_vl")
    model, encoder = HuggingFaceVisionLanguageModel(config=config), MultiModalTaskEncoder(processor=processor)
    model.model.get_decoder().layers[1].add_module("mixer", torch.nn.Conv1d(1, 1, 1).requires_grad_(False))
    padding = HuggingFaceVisionLanguageModel(model.model)
    assert "convolution" in caplog.text
    samples = [encoder.prepare(sample) for sample in image_samples()]
    assert_close(padding(encoder.collate_packs([samples]))["loss"], model(encoder(samples))["loss"])


@pytest.mark.parametrize("family", FAMILIES)
def test_packs_are_planned_without_decoding_images(family, monkeypatch):
    from PIL import Image

    records, sizes = [{"text": "a cat"}], torch.randint(5, 60, (24, 2)).tolist()
    for number, size in enumerate(sizes):
        exif = Image.Exif()
        exif[0x0112] = 1 + number % 8
        picture(number, *size).save(name := f"{number}.{('jpg', 'png', 'tiff')[number % 3]}", exif=exif)
        records.append({"image": name, "prompt": "a cat?", "completion": "yes"})
    Path("data.json").write_text(json.dumps(records))
    dataset = JsonConversations("data.json", encoder=dict(processor=tiny(family)[1]))
    lengths = [len(sample.tokens) for sample in dataset]
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", None)
    assert [dataset.sample_length(index) for index in range(len(dataset))] == lengths
    assert not hasattr(JsonConversations("data.json", encoder=dataset.encoder, transform=[str]), "sample_length")


def test_truncation_never_cuts_an_image():
    encoder = MultiModalTaskEncoder(processor=tiny("qwen2_5_vl")[1])
    sample = encoder.prepare(image_samples()[0])
    cut = encoder.truncate(sample, sample.images_end)
    assert (cut.tokens == encoder.processor.image_token_id).sum() == sample.image_tokens
    assert len(cut.token_inputs["mm_token_type_ids"]) == len(cut.tokens)
    assert encoder.truncate(sample, sample.images_end - 1) is None


def test_the_image_mark_in_a_question_needs_an_image_and_in_an_answer_is_text():
    encoder = MultiModalTaskEncoder(processor=tiny("qwen2_5_vl")[1])
    messages = [dict(role=role, content="an <image> tag") for role in ("user", "assistant")]
    shown = encoder.prepare(ConversationSample(messages=messages, images=[picture()]))
    assert encoder.tokenizer.decode(shown.tokens).count("<image>") == 1
    with pytest.raises(ValueError, match="1 times, but the sample has 0 images.*token_str"):
        encoder.prepare(ConversationSample(messages=messages))


def test_mismatches_are_named():
    config, processor = tiny("llava")
    with pytest.raises(ConfigError, match="processor=..."):
        HuggingFaceVisionLanguageModel(config=config)(byte_encoder()(mixed_samples()))
    with pytest.raises(ConfigError, match="no parameter has 'visual'.*model.vision_tower"):
        HuggingFaceVisionLanguageModel(config=config, freeze=["visual"])
    with pytest.raises(ConfigError, match="takes the place of tokenizer"):
        MultiModalTaskEncoder("ByteTokenizer", processor=processor)
    with pytest.raises(ValueError, match="reserves for images"):
        MultiModalTaskEncoder(processor=processor).prepare(VQASample(context="a", answers="an <image> tag"))
