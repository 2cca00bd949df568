import copy
import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pimm.datasets import COLLATES
from pimm.datasets.multimodal import (
    CaptioningSample,
    ConversationSample,
    InterleavedSample,
    MultiModalTaskEncoder,
    Piece,
    SampleEncoder,
    SimilarityInterleavedSample,
    TextSample,
    TileImageProcessor,
    VQASample,
)
from pimm.utils.errors import ConfigError
from tests.tasks.language.language import CHATML, byte_encoder, hf_tokenizer, mixed_samples, picture


def spell(ids):
    names = {-200: "#", 257: "^", 258: "$"}
    return "".join(names.get(token) or chr(token) for token in ids.tolist() if token != -100)


def encoded(sample, **options):
    """The tokens and the supervised labels as text, with # for an image, ^ for the start and $ for the stop."""
    output = byte_encoder(**options).encode_sample(sample)
    assert torch.equal(output.loss_mask, (output.labels != -100).float())
    shifted = output.labels[:-1] != -100
    assert torch.equal(output.labels[:-1][shifted], output.tokens[1:][shifted])
    assert (output.tokens == -200).sum() == len(output.num_image_tiles)
    assert sum(output.num_image_tiles) == len(output.images)
    return spell(output.tokens), spell(output.labels)


def supervised(tokenizer, sample, **options):
    output = MultiModalTaskEncoder(tokenizer, TileImageProcessor(4), **options).encode_sample(sample)
    return tokenizer.decode(output.labels[output.labels >= 0])


def test_vqa_supervises_answers_and_stop_tokens():
    sample = VQASample(image=picture(), context=["A?", "B?"], answers=["x", "y"])
    assert encoded(sample) == ("^USER: #\nA? ASSISTANT: x$USER: B? ASSISTANT: y", "x$y$")
    sample = VQASample(image=[picture(), picture()], context="<image> or <image>?", answers="not <image>")
    assert encoded(sample) == ("^USER: # or #? ASSISTANT: not <image>", "not <image>$")


def test_one_question_with_several_answers_takes_the_weightiest():
    assert encoded(VQASample(context="?", answers=["a", "b"]))[1] == "a$"
    assert encoded(VQASample(context="?", answers=["a", "b"], answer_weights=torch.tensor([1, 2])))[1] == "b$"


def test_caption_text_and_settings():
    config = dict(caption_prompt="Say [I]", system="Be brief.", stop_string="!", image_token=dict(token_str="[I]"))
    caption = CaptioningSample(image=picture(), caption=7)
    assert encoded(caption, multimodal_sample_config=config, image_tag_type="internvl") == (
        "^Be brief. USER: Say <img>#</img> ASSISTANT: 7",
        "7!",
    )
    assert encoded(TextSample(text="an <image> tag")) == ("^an <image> tag", "an <image> tag$")


def test_a_sample_that_ends_in_an_image_keeps_its_placeholder():
    assert encoded(InterleavedSample(sequence=["a", "b", picture(), "c", picture()])) == ("^a b#c#", "a bc")


def test_two_images_may_match_one_sentence():
    images = [picture(1), picture(2, 8, 4), picture(3)]
    sample = SimilarityInterleavedSample(images=images, texts=["a", "b", "c"], matched_text_indices=[2, 0, 0])
    assert encoded(sample) == ("^a##b c#", "ab c")
    assert encoded(sample, multimodal_sample_config=dict(image_following_text=False))[0] == "^##a b#"
    output = byte_encoder().encode_sample(sample)
    assert output.num_image_tiles == [2, 1, 1]
    assert torch.equal(output.images[-1:], TileImageProcessor(4)(images[0]))


def test_without_indices_the_matrix_assigns_images():
    def layout(matrix):
        images = [picture()] * len(matrix)
        return encoded(SimilarityInterleavedSample(images=images, texts=["a", "b"], similarity_matrix=matrix))[0]

    assert layout(torch.tensor([[0.9, 0.8], [0.7, 0.1]])) == "^a#b#"
    assert layout([[0.9, 0.8], [0.7, 0.1], [0.1, 0.2]]) == "^a#b##"


def test_answers_are_found_although_their_tokens_depend_on_context():
    tokenizer = hf_tokenizer()
    sample = VQASample(context=["is it a cat?", "a cat?"], answers=["cat", "yes  a  cat"])
    output = MultiModalTaskEncoder(tokenizer).encode_sample(sample)
    [alone] = tokenizer.encode("cat", add_special_tokens=False)
    assert alone not in output.labels
    assert supervised(tokenizer, sample) == " cat</s> yes  a  cat</s>"


def test_chat_templates_give_the_tokenizers_own_tokens():
    tokenizer = hf_tokenizer(CHATML)
    roles, texts = ["system", "user", "assistant", "user", "assistant"], ["cat", "cat", " cat\n", "é?", ""]
    messages = [dict(role=role, content=text) for role, text in zip(roles, texts, strict=True)]
    output = MultiModalTaskEncoder(tokenizer).encode_sample(ConversationSample(messages=messages))
    assert output.tokens.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)[:-1]
    assert supervised(tokenizer, ConversationSample(messages=messages)) == "cat<|im_end|><|im_end|>"
    assert supervised(tokenizer, VQASample(image=picture(), context="a", answers="b")) == "b<|im_end|>"


def test_a_template_that_rewrites_earlier_answers_gives_each_turn_a_sequence_with_its_images():
    forgetting = CHATML.replace("m.content | trim", "m.content if loop.last else m.content.split('|')[-1]")
    encoder = MultiModalTaskEncoder(hf_tokenizer(forgetting), TileImageProcessor(4), num_image_embeddings_per_tile=4)
    sample = VQASample(image=[picture(1), picture(2)], context=["<image>a", "<image>b"], answers=["c|d", "e|f"])
    assert supervised(hf_tokenizer(forgetting), sample) == "c|d<|im_end|>e|f<|im_end|>"
    batch = encoder([sample, TextSample(text="x")])
    assert batch["layout"].sequences_per_sample == (2, 1) and (batch["tokens"] == -200).sum(1).tolist() == [1, 2, 0]
    assert torch.equal(batch["media"][0], batch["media"][1]) and len(batch["media"]) == 3


def test_a_tokenizer_without_offsets():
    from transformers import ByT5Tokenizer

    assert supervised(ByT5Tokenizer(), VQASample(context=["a", "b"], answers=["é", "d"])) == "é</s>d</s>"


def test_plain_objects_serve_as_tokenizer_and_image_processor():
    class Encodes:
        eos_token = "$"

        def encode(self, text, add_special_tokens):
            return list(text.encode())

    class Called(Encodes):
        def __call__(self, text, **options):
            return SimpleNamespace(input_ids=self.encode(text, **options))

    tiles = np.zeros((2, 3, 4, 4), np.float32)
    for tokenizer, pixels in ((Encodes(), {"pixel_values": [tiles]}), (Called(), SimpleNamespace(pixel_values=tiles))):
        encoder = MultiModalTaskEncoder(tokenizer, lambda image, pixels=pixels: pixels)
        output = encoder.encode_sample(VQASample(image=picture(), context="a", answers="b"))
        assert (spell(output.labels), output.num_image_tiles) == ("b$", [2])


def test_hugging_face_processors_are_built_by_name(tmp_path):
    import transformers

    size = dict(size={"shortest_edge": 4}, crop_size={"height": 4, "width": 4})
    plain = transformers.CLIPImageProcessorPil(**size)
    tiling = transformers.LlavaNextImageProcessorPil(**size, image_grid_pinpoints=[[4, 8], [8, 8]])
    hf_tokenizer(CHATML).save_pretrained("words")
    image = picture(0, 8, 8)
    as_energon_gives_it = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
    for processor, tiles in ((plain, 1), (tiling, 5)):
        processor.save_pretrained("pictures")
        encoder = COLLATES.build(dict(type="MultiModalTaskEncoder", tokenizer="words", image_processor="pictures"))
        output = encoder.encode_sample(CaptioningSample(image=as_energon_gives_it, caption="cat"))
        assert output.num_image_tiles == [tiles]
        assert torch.equal(output.images, processor(image, return_tensors="pt").pixel_values.reshape(-1, 3, 4, 4))


def test_tiles_are_cut_row_by_row():
    image = picture(0, 8, 8)
    tiles = TileImageProcessor(4, max_tiles=6, mean=0, std=1)(image)
    assert torch.allclose(tiles[1].permute(1, 2, 0), torch.from_numpy(np.array(image))[:4, 4:] / 255)
    assert [len(TileImageProcessor(4, 6)(picture(0, *size))) for size in ((2, 2), (40, 4), (30, 20))] == [1, 6, 6]


def test_inputs_are_not_changed_and_the_encoder_pickles():
    samples = [
        *mixed_samples(),
        ConversationSample(messages=[dict(role=r, content="x") for r in ("user", "assistant")]),
    ]
    samples[-1].images = [picture()]
    before = copy.deepcopy(samples)
    encoder = byte_encoder(multimodal_sample_config=dict(system="s"))
    assert torch.equal(encoder(samples)["tokens"], pickle.loads(pickle.dumps(encoder))(samples)["tokens"])
    assert samples == before


def test_ones_own_sample_type():
    @dataclass
    class Riddle:
        hint: str

    class RiddleEncoder(SampleEncoder):
        def encode(self, input_sample, output_sample):
            return self.fill(input_sample, output_sample, [Piece(input_sample.hint, False), Piece("!", True)])

    encoder = byte_encoder()
    with pytest.raises(NotImplementedError, match="Riddle.*VQASample, CaptioningSample"):
        encoder.encode_sample(Riddle("a"))
    encoder.register_encoder("Riddle", RiddleEncoder(encoder.tokenizer))
    assert spell(encoder.encode_sample(Riddle("a")).labels) == "!"


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (VQASample(context=["a", "b"], answers=["c"]), "2 questions, but there are 1 answers"),
        (VQASample(context="<image>", answers="c"), "1 times, but the sample has 0 images"),
        (VQASample(context="a", answers={"b": 1}), "answers must be text"),
        (ConversationSample(messages=[dict(role="user", content="a")]), "no answer"),
        (CaptioningSample(image=torch.full((3, 4, 4), -2.0), caption="a"), "outside 0 to 1"),
        (SimilarityInterleavedSample(images=[picture()], texts=["a"]), "neither matched_text_indices"),
        (SimilarityInterleavedSample(images=[picture()], texts=["a"], matched_text_indices=[1]), "one of 1 texts"),
    ],
)
def test_bad_samples_say_what_is_wrong(sample, message):
    sample.__key__ = "the-key"
    with pytest.raises((TypeError, ValueError), match=f"(?s){message}.*the-key"):
        byte_encoder().encode_sample(sample)


def test_wrong_settings_are_named():
    with pytest.raises(ConfigError, match="image_tag_type='html'"):
        byte_encoder(image_tag_type="html")
    with pytest.raises(ConfigError, match="Did you mean 'system'"):
        byte_encoder(multimodal_sample_config=dict(sytem="a"))
    with pytest.raises(ConfigError, match="image_processor=None"):
        MultiModalTaskEncoder("ByteTokenizer").encode_sample(CaptioningSample(image=picture(), caption="a"))
