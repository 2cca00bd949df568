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


LENGTHS = [3, 17, 9, 24, 5, 12, 7, 20, 4, 15, 6, 11, 2, 8]
SMALL_MODEL = dict(
    type="SmallVisionLanguageModel", vocab_size=259, width=8, depth=1, heads=2, tile_size=4, patch_size=2
)
TWO_STREAM_MODEL = dict(type="SmallTwoStreamModel", vocab_size=50, channels=3, width=8, depth=1, heads=2)
TIMED_TAGS = ("per_second", "utilisation")


class Clips:
    """Two-stream samples, each `und` tokens of text, then `vision` rows of vision, one of action and two of sound."""

    def __init__(self, sizes=((3, 20), (5, 130), (2, 9), (4, 260), (6, 31), (1, 60)), is_image=False):
        self.sizes, self.is_image = sizes, is_image

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        und, vision = self.sizes[index]
        gen = torch.randn(vision + 3, 3, generator=torch.Generator().manual_seed(index))
        parts = dict(zip(("vision", "action", "sound"), gen.split([vision, 1, 2]), strict=True))
        return dict(und_tokens=torch.arange(und) + index, is_image=self.is_image, **parts)


def packed_run(**data):
    """Changes to `tests.support.config`: five packs of `LENGTHS`, two a step. `data` replaces keys of `data`."""
    data = dict(train=dict(type=Tokens, lengths=LENGTHS), packing=dict(capacity=32)) | data
    return dict(model=SMALL_MODEL, batch_size=2, data=data)


def two_stream_run(**clips):
    data = dict(train=dict(type=Clips, **clips), collate="TwoStreamCollator", packing=dict(capacity=280))
    return dict(model=TWO_STREAM_MODEL, batch_size=1, data=data)
