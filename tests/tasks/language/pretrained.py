"""Tiny random image+text models of three families, each with its real processor. Nothing is downloaded."""

import pytest
import torch

from pimm.datasets.multimodal import CaptioningSample, ConversationSample, InterleavedSample, TextSample, VQASample
from tests.tasks.language.language import hf_tokenizer, picture

TEXT = dict(
    vocab_size=400,
    hidden_size=32,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    initializer_range=0.3,
    pad_token_id=3,
    bos_token_id=1,
    eos_token_id=2,
)
VISION = dict(
    hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=2
)
FAMILIES = ("idefics3", "llava", "qwen2_5_vl")


def template(image):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
        f"{{{{ part.text if part.type == 'text' else '{image}' }}}}"
        "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def tiny(family):
    """The model's config as a dict, and its processor."""
    import transformers

    tokenizer = hf_tokenizer()
    if family == "qwen2_5_vl":
        tokenizer.add_tokens(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"], True)
        images = transformers.Qwen2VLImageProcessorPil(patch_size=2, size=dict(shortest_edge=16, longest_edge=400))

        class Qwen2_5_VLProcessor(transformers.Qwen2_5_VLProcessor):  # Its video processor needs torchvision.
            def check_argument_for_proper_class(self, name, argument):
                return argument is None or super().check_argument_for_proper_class(name, argument)

        chat = template("<|vision_start|><|image_pad|><|vision_end|>")
        processor = Qwen2_5_VLProcessor(images, tokenizer, None, chat_template=chat)
        rope = dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 3, 3])
        vision = dict(depth=2, hidden_size=8, intermediate_size=8, num_heads=2, out_hidden_size=32, patch_size=2)
        config = dict(
            text_config=TEXT | dict(rope_parameters=rope),
            vision_config=vision | dict(window_size=8, fullatt_block_indexes=[1]),
            video_token_id=processor.video_token_id,
        )
    elif family == "llava":
        tokenizer.add_tokens(["<image>"], True)
        images = transformers.CLIPImageProcessorPil(size=dict(shortest_edge=8), crop_size=dict(height=8, width=8))
        processor = transformers.LlavaProcessor(
            images, tokenizer, 2, "default", template("<image>\n"), num_additional_image_tokens=1
        )
        config = dict(text_config=TEXT | dict(model_type="llama"), vision_config=dict(VISION))
    else:
        images = transformers.Idefics3ImageProcessorPil(size=dict(longest_edge=16), max_image_size=dict(longest_edge=8))
        processor = transformers.Idefics3Processor(images, tokenizer, 4, template("<image>"))
        config = dict(text_config=TEXT | dict(model_type="llama"), vision_config=dict(VISION), pad_token_id=3)
    return dict(model_type=family, image_token_id=processor.image_token_id, **config), processor


def save_tiny(folder, family="idefics3", seed=0):
    """A folder that stands for a model on the hub. With the family "llama" it is a text model."""
    import transformers

    from tests.tasks.language.language import CHATML

    torch.manual_seed(seed)
    if family == "llama":
        config, processor = dict(model_type="llama", tie_word_embeddings=True, **TEXT), hf_tokenizer(CHATML)
    else:
        config, processor = tiny(family)
    auto = transformers.AutoModelForCausalLM if family == "llama" else transformers.AutoModelForImageTextToText
    auto.from_config(transformers.AutoConfig.for_model(**config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def image_samples():
    """With no image, one, and several of different shapes."""
    chat = [{"from": "human", "value": "a cat?"}, {"from": "gpt", "value": "yes"}]
    return [
        VQASample(image=picture(1, 20, 12), context=["a cat?", "a dog?"], answers=["yes a cat", "no"]),
        ConversationSample(messages=chat),
        InterleavedSample(sequence=["a", picture(2, 8, 24), picture(3, 16, 16), "cat"]),
        TextSample(text="is it a cat or a dog?"),
        CaptioningSample(image=picture(4, 9, 5), caption="a dog"),
    ]


def downloaded(name, *patterns):
    """The folder of these files of a model on the hub. Skips the test where they cannot be had."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.txt", *patterns])
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
