"""Encodes each type of sample, and batches or packs the results."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pimm.datasets.builder import COLLATES
from pimm.datasets.packing.packer import greedy_knapsack
from pimm.tasks.language.encoders import conversations, documents
from pimm.tasks.language.encoders.base import SampleEncoder
from pimm.tasks.language.encoders.collator import TokenCollator
from pimm.tasks.language.encoders.config import SampleSettings, as_sample_config
from pimm.tasks.language.encoders.joint import JointProcessor
from pimm.tasks.language.encoders.processors import build_processor
from pimm.tasks.language.encoders.records import is_shard_record, parse_shard_record
from pimm.tasks.language.encoders.samples import (
    ImageTextRawBatch,
    ImageTextSample,
    PackedImageTextSample,
    PreferenceSample,
)
from pimm.tasks.language.encoders.text import ChatTokenizer
from pimm.tasks.language.encoders.token_dicts import is_token_dict
from pimm.utils.errors import ConfigError, add_note

_ENCODERS: dict[str, type[SampleEncoder]] = {
    "VQASample": conversations.VQASampleEncoder,
    "CaptioningSample": conversations.CaptioningSampleEncoder,
    "ConversationSample": conversations.ConversationSampleEncoder,
    "InterleavedSample": documents.InterleavedSampleEncoder,
    "SimilarityInterleavedSample": documents.SimilarityInterleavedEncoder,
    "CompletionSample": documents.CompletionSampleEncoder,
    "TextSample": documents.TextSampleEncoder,
}
_NEMO_PACK_MULTIPLE = 64


@COLLATES.register_module()
class MultiModalTaskEncoder(TokenCollator):
    """Turns chats, texts and images into tokens. Give it to a dataset as `encoder`, or as `data.collate`.

    Args:
        tokenizer: An object, a name on the Hugging Face Hub, a folder, or `dict(type="AutoTokenizer", name=..., ...)`.
            "ByteTokenizer" needs no download.
        image_processor: The same, for a processor that cuts images into tiles of one size.
        processor: The same, for an image+text model of transformers. It takes the place of those two.
        added_tokens: Texts that become one new token each. The pretrained models grow to hold them, and train them.
        multimodal_sample_config: A dict of
            `system`, which opens every chat that has no system message;
            `chat_template`, Jinja source that replaces the tokenizer's;
            `chat_template_kwargs`, variables of the template, such as dict(enable_thinking=False);
            `extend_template`, True to write tools, a system message and reasoning where the template knows none;
            `stop_string`, which ends an answer where the template does not, in place of the tokenizer's eos_token;
            `date`, the template's "today", as in "2025-06-30", by default the day on which the run began;
            `caption_prompt`, the question that a caption answers;
            `image_token`, a dict of `token_str` ("<image>") and `token_id` (-200);
            `image_following_text`, False to put an image before the sentence that it matches;
            `ignore_place_holder`, the label of what is not supervised (-100).
        num_image_embeddings_per_tile: The positions that a tile takes in the model.
        image_tag_type: "internvl" wraps each image in <img> and </img>, and "nvlm" in <Image> and </Image>.
        packed_sequence: True makes `batch` pack by itself, as Energon's loader needs. `data.packing` does not.
        packed_sequence_size: The capacity of those packs, or -1 for no limit.
        pad_to_multiple_of: Each sample of a pack is rounded up to this: by default 1, or 64 with `packed_sequence`.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        image_processor: Any = None,
        multimodal_sample_config: SampleSettings = None,
        packed_sequence: bool = False,
        packed_sequence_size: int = -1,
        num_image_embeddings_per_tile: int = 576,
        image_tag_type: str | None = None,
        pad_to_multiple_of: int | None = None,
        processor: Any = None,
        added_tokens: Sequence[str] | None = None,
    ) -> None:
        if packed_sequence_size != -1 and packed_sequence_size < 1:
            raise ConfigError(f"packed_sequence_size={packed_sequence_size} must be at least 1, or -1 for no limit.")
        if processor is not None and (tokenizer, image_processor, image_tag_type) != (None, None, None):
            raise ConfigError("processor takes the place of tokenizer, image_processor and image_tag_type.")
        self.processor = build_processor(processor, "AutoProcessor")
        if self.processor is not None:
            tokenizer = getattr(self.processor, "tokenizer", self.processor)  # A text model's is its tokenizer.
            image_processor = getattr(self.processor, "image_processor", None)
        self.added_tokens = added_tokens or ()
        self.tokenizer = _build_tokenizer(tokenizer, self.added_tokens)
        self.image_processor = build_processor(image_processor, "AutoImageProcessor")
        has_joint_processor = self.processor is not None and self.image_processor is not None
        self.joint_processor = JointProcessor(self.processor) if has_joint_processor else None
        self.sample_config = as_sample_config(multimodal_sample_config)
        self.image_tag_type = image_tag_type
        self.packed_sequence = packed_sequence
        self.packed_sequence_size = packed_sequence_size
        if pad_to_multiple_of is None:
            pad_to_multiple_of = _NEMO_PACK_MULTIPLE if packed_sequence else 1
        super().__init__(
            pad_token_id=_pad_token_id(self.tokenizer),
            pad_to_multiple_of=pad_to_multiple_of,
            num_image_embeddings_per_tile=num_image_embeddings_per_tile,
            media_token_index=self.sample_config.image_token.token_id,
            ignore_index=self.sample_config.ignore_place_holder,
        )
        shared = (self.tokenizer, self.image_processor, self.sample_config, image_tag_type, self.joint_processor)
        self.encoders = {name: kind(*shared) for name, kind in _ENCODERS.items()}
        self.chat = conversations.ConversationSampleEncoder(*shared).chat

    def register_encoder(self, sample_type: str | type, encoder: SampleEncoder) -> None:
        """Encode samples of the class with this name, and of its subclasses, with `encoder`."""
        name = sample_type if isinstance(sample_type, str) else sample_type.__name__
        self.encoders[name] = encoder

    def prepare(self, sample: Any) -> ImageTextSample:
        if isinstance(sample, ImageTextSample) or is_token_dict(sample):
            return super().prepare(sample)
        try:
            return super().prepare(self.encode_sample(sample))
        except NotImplementedError as error:  # No sample of this type will do, so it is not one more bad sample.
            raise ConfigError(f"{error} For shards, set sample_type and field_map.") from error

    def encode_sample(self, sample: Any) -> ImageTextSample:
        """The sample's tokens, labels and images. Types are matched by name, so Energon's serve as well as ours."""
        sample = self._parsed(sample)
        if isinstance(sample, PreferenceSample):
            if not sample.is_demonstration:
                raise ConfigError(
                    f"Sample {sample.__key__!r} has chosen and rejected answers, which plain fine-tuning cannot use. "
                    "Train it with HuggingFaceDPO and PreferenceEncoder, as `pimm init --task preference` does."
                )
            sample = sample.with_answer(sample.chosen)
        encoder = self._encoder_for(sample)
        with _naming(sample) as blank:
            return encoder.encode(sample, blank)

    def encode_prompt(self, sample: Any) -> ImageTextSample:
        """The tokens and images from which the model generates the sample's last answer."""
        sample = self._parsed(sample)
        if isinstance(sample, PreferenceSample):
            sample = sample.with_answer(sample.chosen[:1])
        encoder = self._encoder_for(sample)
        with _naming(sample) as blank:
            return encoder.encode_prompt(sample, blank)

    def _parsed(self, sample: Any) -> Any:
        if is_shard_record(sample) and "dict" not in self.encoders:
            return parse_shard_record(sample, self.sample_config.image_token.token_str)
        return sample

    def _encoder_for(self, sample: object) -> SampleEncoder:
        for kind in type(sample).__mro__:
            if kind.__name__ in self.encoders:
                return self.encoders[kind.__name__]
        raise NotImplementedError(
            f"There is no encoder for {type(sample).__name__}. Known types: {', '.join(self.encoders)}. "
            "Add one with register_encoder."
        )

    def select_samples_to_pack(self, samples: Sequence[ImageTextSample]) -> list[list[ImageTextSample]]:
        """Group encoded samples into packs of at most `packed_sequence_size`, counting tiles and rounding."""
        if self.packed_sequence_size < 1:
            raise ConfigError("packed_sequence_size=-1 leaves packs without a size. Set it to their capacity.")
        lengths = [self.sample_length(sample) for sample in samples]
        for sample, length in zip(samples, lengths, strict=True):
            if length > self.packed_sequence_size:
                raise ConfigError(
                    f"Sample {sample.__key__!r} has length {length}, above "
                    f"packed_sequence_size={self.packed_sequence_size}. Raise that, or shorten the sample."
                )
        return greedy_knapsack(lengths, samples, self.packed_sequence_size)

    def batch(self, samples: Sequence[Any]) -> ImageTextRawBatch:
        has_packs = any(isinstance(sample, PackedImageTextSample) for sample in samples)
        if self.packed_sequence and samples and not has_packs:
            groups = self.select_samples_to_pack(samples) if self.packed_sequence_size > 0 else [list(samples)]
            samples = [self.pack_selected_samples(group) for group in groups]
        return super().batch(samples)

    def save_pretrained(self, folder: Path) -> None:
        """Write the processor or the tokenizer, with the chat template that training used.

        A tokenizer that is not Hugging Face's has no such files.
        """
        if not isinstance(self.tokenizer, ChatTokenizer):
            return
        owner: Any = copy.copy(self.tokenizer if self.processor is None else self.processor)
        owner.chat_template = self.chat.template()
        owner.save_pretrained(folder)

    def stops(self) -> tuple[list[int], list[str]]:
        """Where generation must stop: the ids of the stops that are special tokens, and the other stops as text."""
        special = self.tokenizer.get_added_vocab() if isinstance(self.tokenizer, ChatTokenizer) else {}
        if getattr(self.tokenizer, "eos_token_id", None) is not None:
            special = {**special, self.tokenizer.eos_token: self.tokenizer.eos_token_id}
        stops = [stop for stop in self.chat.stops() if stop]
        return [special[stop] for stop in stops if stop in special], [stop for stop in stops if stop not in special]


def find_encoder(data: object) -> Mapping[str, Any] | MultiModalTaskEncoder | None:
    """The entry of a config's `data` that encodes its training samples, if that is a `MultiModalTaskEncoder`.

    No dataset is opened: its files may be gone by now.
    """
    if not isinstance(data, Mapping):
        return None
    for entry in (data.get("collate"), data.get("encoder")):
        if isinstance(entry, MultiModalTaskEncoder):
            return entry
        if isinstance(entry, Mapping):
            kind = COLLATES.resolve(entry.get("type", MultiModalTaskEncoder))
            if isinstance(kind, type) and issubclass(kind, MultiModalTaskEncoder):
                return entry
    inner = (data.get("train"), data.get("dataset"), *(data.get("datasets") or ()))
    return next(filter(None, map(find_encoder, inner)), None)


def build_encoder(entry: Mapping[str, Any] | MultiModalTaskEncoder) -> MultiModalTaskEncoder:
    """The encoder itself, or the one that a dict describes."""
    if isinstance(entry, Mapping):
        return COLLATES.build(entry, {"type": "MultiModalTaskEncoder"})
    return entry


def _build_tokenizer(entry: object, added_tokens: Sequence[str]) -> Any:
    tokenizer = build_processor(entry, "AutoTokenizer")
    if not (callable(tokenizer) or hasattr(tokenizer, "encode")):
        raise ConfigError(f"tokenizer={entry!r} must be a tokenizer, its name or dict(type=...). Or set processor.")
    if added_tokens:
        if isinstance(added_tokens, str) or not isinstance(tokenizer, ChatTokenizer):
            raise ConfigError("added_tokens must be a list of texts, and needs a Hugging Face tokenizer.")
        tokenizer.add_tokens(list(added_tokens))
    return tokenizer


def _pad_token_id(tokenizer: object) -> int:
    for name in ("pad_token_id", "eos_token_id"):
        if (token := getattr(tokenizer, name, None)) is not None:
            return token
    return 0


@contextmanager
def _naming(sample: object) -> Iterator[ImageTextSample]:
    """A blank encoded sample with this one's keys. An error in the block gets a note that names the sample."""
    key = getattr(sample, "__key__", "")
    try:
        yield ImageTextSample(__key__=key, __restore_key__=getattr(sample, "__restore_key__", ()))
    except Exception as error:
        add_note(error, f"Raised while encoding sample {key!r}.")
        raise
