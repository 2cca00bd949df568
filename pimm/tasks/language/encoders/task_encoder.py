"""Encodes each type of sample, and batches or packs the results."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pimm.datasets.builder import COLLATES
from pimm.datasets.packing.packer import greedy_knapsack
from pimm.tasks.language.encoders import encoders
from pimm.tasks.language.encoders.chat import ChatFormat, fallback_template
from pimm.tasks.language.encoders.collator import TokenCollator, is_token_dict
from pimm.tasks.language.encoders.config import as_sample_config
from pimm.tasks.language.encoders.joint import JointProcessor
from pimm.tasks.language.encoders.processors import build_processor
from pimm.tasks.language.encoders.records import is_shard_record, parse_shard_record
from pimm.tasks.language.encoders.samples import ImageTextRawBatch, ImageTextSample, PackedImageTextSample
from pimm.utils.errors import ConfigError, add_note

logger = logging.getLogger("pimm")

_ENCODERS = {
    "VQASample": encoders.VQASampleEncoder,
    "CaptioningSample": encoders.CaptioningSampleEncoder,
    "ConversationSample": encoders.ConversationSampleEncoder,
    "InterleavedSample": encoders.InterleavedSampleEncoder,
    "SimilarityInterleavedSample": encoders.SimilarityInterleavedEncoder,
    "CompletionSample": encoders.CompletionSampleEncoder,
    "TextSample": encoders.TextSampleEncoder,
}


@COLLATES.register_module()
class MultiModalTaskEncoder(TokenCollator):
    """Give it to a dataset as `encoder` or, for your own dataset of raw samples, as `data.collate`.

    `tokenizer` and `image_processor` are objects, names on the Hugging Face hub, folders, or `dict(type=..., ...)`.
    `processor`, given in the same ways, takes their place for an image+text model of transformers.
    With `packed_sequence`, `batch` packs instead of padding, into packs of `packed_sequence_size` if that is set;
    samples are then rounded up to 64 unless `pad_to_multiple_of` is given. `data.packing` needs neither setting.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        image_processor: Any = None,
        multimodal_sample_config: Any = None,
        packed_sequence: bool = False,
        packed_sequence_size: int = -1,
        num_image_embeddings_per_tile: int = 576,
        image_tag_type: str | None = None,
        pad_to_multiple_of: int | None = None,
        processor: Any = None,
    ) -> None:
        if packed_sequence_size != -1 and packed_sequence_size < 1:
            raise ConfigError(f"packed_sequence_size={packed_sequence_size} must be at least 1, or -1 for no limit.")
        self.processor = build_processor(processor, "AutoProcessor")
        self.joint_processor = None
        if self.processor is not None:
            if tokenizer is not None or image_processor is not None or image_tag_type is not None:
                raise ConfigError("processor takes the place of tokenizer, image_processor and image_tag_type.")
            tokenizer = getattr(self.processor, "tokenizer", self.processor)  # A text model's is its tokenizer.
            if (image_processor := getattr(self.processor, "image_processor", None)) is not None:
                self.joint_processor = JointProcessor(self.processor)
        self.tokenizer = build_processor(tokenizer, "AutoTokenizer")
        if not (callable(self.tokenizer) or hasattr(self.tokenizer, "encode")):
            raise ConfigError(
                f"tokenizer={tokenizer!r} must be a tokenizer, its name or dict(type=...). Or set processor."
            )
        self.image_processor = build_processor(image_processor, "AutoImageProcessor")
        own = getattr(self.tokenizer, "init_kwargs", {}).get("processor_class")
        if own and processor is None and hasattr(self.image_processor, "preprocess"):
            logger.warning(
                f"This tokenizer belongs to {own}, which writes other tokens for an image than tokenizer and "
                "image_processor do. For a pretrained image+text model, give processor=... in their place."
            )
        self.sample_config = config = as_sample_config(multimodal_sample_config)
        self.image_tag_type = image_tag_type
        self.packed_sequence, self.packed_sequence_size = packed_sequence, packed_sequence_size
        pads = (getattr(self.tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
        super().__init__(
            pad_token_id=next((token for token in pads if token is not None), 0),
            pad_to_multiple_of=(64 if packed_sequence else 1) if pad_to_multiple_of is None else pad_to_multiple_of,
            num_image_embeddings_per_tile=num_image_embeddings_per_tile,
            media_token_index=config.image_token.token_id,
            ignore_index=config.ignore_place_holder,
        )
        self.encoders: dict[str, encoders.SampleEncoder] = {
            name: kind(self.tokenizer, self.image_processor, config, image_tag_type, self.joint_processor)
            for name, kind in _ENCODERS.items()
        }

    def register_encoder(self, sample_type: str | type, encoder: encoders.SampleEncoder) -> None:
        """Encode samples of the class with this name, and of its subclasses, with `encoder`."""
        self.encoders[sample_type if isinstance(sample_type, str) else sample_type.__name__] = encoder

    def save_pretrained(self, folder: Path) -> None:
        """Write the processor or the tokenizer, with the chat template that training used."""
        owner = copy.copy(self.tokenizer if self.processor is None else self.processor)
        if not hasattr(owner, "save_pretrained"):
            return logger.warning(f"{type(owner).__name__} is no Hugging Face tokenizer, so it is not exported.")
        template = ChatFormat(self.tokenizer, self.sample_config, self.processor).template
        owner.chat_template = template or fallback_template(self.tokenizer, self.sample_config)
        owner.save_pretrained(folder)

    def stop_token_id(self) -> int | None:
        """The token that ends an answer in training, if that is one token that the tokenizer holds special."""
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        chat = ChatFormat(self.tokenizer, self.sample_config, self.processor)
        chat.is_quiet = True
        pieces = chat.pieces(messages)
        answer = "".join(piece.text for piece in pieces if piece.supervised)
        added: dict[str, int] = getattr(self.tokenizer, "get_added_vocab", dict)()
        return next((added[token] for token in sorted(added, key=len, reverse=True) if answer.endswith(token)), None)

    def encode_sample(self, sample: Any) -> ImageTextSample:
        """Types are matched by name, so Energon's samples serve as well as ours."""
        if is_shard_record(sample) and "dict" not in self.encoders:
            sample = parse_shard_record(sample, self.sample_config.image_token.token_str)
        name = next((kind.__name__ for kind in type(sample).__mro__ if kind.__name__ in self.encoders), None)
        if name is None:
            raise NotImplementedError(
                f"There is no encoder for {type(sample).__name__}. Known types: {', '.join(self.encoders)}. "
                "Add one with register_encoder."
            )
        key = getattr(sample, "__key__", "")
        blank = ImageTextSample(__key__=key, __restore_key__=getattr(sample, "__restore_key__", ()))
        try:
            return self.encoders[name].encode(sample, blank)
        except Exception as error:
            add_note(error, f"Raised while encoding sample {key!r}.")
            raise

    def prepare(self, sample: Any) -> ImageTextSample:
        if isinstance(sample, ImageTextSample) or is_token_dict(sample):
            return super().prepare(sample)
        try:
            return super().prepare(self.encode_sample(sample))
        except NotImplementedError as error:  # No sample of this type will do, so it is not one more bad sample.
            raise ConfigError(f"{error} For shards, set sample_type and field_map.") from error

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
        if self.packed_sequence and samples and not any(isinstance(s, PackedImageTextSample) for s in samples):
            groups = self.select_samples_to_pack(samples) if self.packed_sequence_size > 0 else [list(samples)]
            samples = [self.pack_selected_samples(group) for group in groups]
        return super().batch(samples)
