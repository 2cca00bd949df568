"""Models of packed sequences, and the parts for building your own."""

from pimm.models.sequence.attention import packed_attention
from pimm.models.sequence.flops import TransformerShape
from pimm.models.sequence.hugging_face import HuggingFaceCausalLM, HuggingFaceVisionLanguageModel
from pimm.models.sequence.streams import StreamPadding, bucket_length, get_padding_stats, two_stream_attention
from pimm.models.sequence.tokens import expand_media
from pimm.models.sequence.two_stream import SmallTwoStreamModel
from pimm.models.sequence.vision_language import SmallVisionLanguageModel

__all__ = [
    "HuggingFaceCausalLM",
    "HuggingFaceVisionLanguageModel",
    "SmallTwoStreamModel",
    "SmallVisionLanguageModel",
    "StreamPadding",
    "TransformerShape",
    "bucket_length",
    "expand_media",
    "get_padding_stats",
    "packed_attention",
    "two_stream_attention",
]
