"""Tokenizers, images, samples and shards for the tests of packing and of image+text data. Nothing is downloaded."""

import io
import tarfile
from functools import cache

import numpy as np
import torch
from PIL import Image

from pimm.datasets.multimodal import (
    ByteTokenizer,
    CaptioningSample,
    InterleavedSample,
    MultiModalTaskEncoder,
    TextSample,
    TileImageProcessor,
    VQASample,
)

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@cache
def _trained_bpe():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=["<unk>", "<s>", "</s>", "<pad>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(["USER: is it a cat or a dog? ASSISTANT: yes a cat", "cat", "yes"] * 5, trainer)
    return bpe.to_str()


def hf_tokenizer(chat_template=None):
    """A real byte-level BPE, in which "cat" and " cat" are different tokens. It puts <s> before a text."""
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer.from_str(_trained_bpe())
    start = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    bpe.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), start])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    tokenizer.chat_template = chat_template
    return tokenizer


def picture(seed=0, width=4, height=4):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def image_bytes(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def byte_encoder(**options):
    """Tiles are 4 pixels wide and take 4 positions."""
    options = {"num_image_embeddings_per_tile": 4, **options}
    return MultiModalTaskEncoder(ByteTokenizer(), TileImageProcessor(4, max_tiles=4), **options)


def mixed_samples():
    """With no image, one image, and several tiled ones."""
    return [
        TextSample(__key__="text", text="Some plain text, longer than the rest of these by a fair number of bytes."),
        VQASample(__key__="vqa", image=picture(1), context=["What?", "Sure?"], answers=["A cat", "Yes"]),
        InterleavedSample(__key__="mixed", sequence=["a", picture(2, 8, 8), "bc", picture(3, 12, 4)]),
        CaptioningSample(__key__="caption", image=picture(4, 4, 8), caption="Noise"),
        TextSample(__key__="short", text="Hi"),
    ]


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    """`members` are (name, bytes), with None for a folder."""
    with tarfile.open(path, "w", format=format) as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.type, header.size = (tarfile.DIRTYPE, 0) if data is None else (tarfile.REGTYPE, len(data))
            archive.addfile(header, io.BytesIO(data or b""))
    return path


class Tokens:
    """Sequences of the given lengths. The first token of each is its index."""

    def __init__(self, lengths, vocabulary=50):
        self.lengths, self.vocabulary = list(lengths), vocabulary

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        tokens = (index + 7 * torch.arange(self.lengths[index]) ** 2) % self.vocabulary
        return {"input_ids": tokens}


def gradients(model, batch):
    """The loss and the flat gradient."""
    model.zero_grad()
    loss = model(batch)["loss"]
    loss.backward()
    return loss.detach(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
