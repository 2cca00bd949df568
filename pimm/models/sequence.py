"""Models of packed sequences, and the parts for building your own."""

from pimm.tasks.language.models.attention import packed_attention
from pimm.tasks.language.models.dpo import HuggingFaceDPO
from pimm.tasks.language.models.flops import TransformerShape
from pimm.tasks.language.models.hugging_face import HuggingFaceCausalLM, HuggingFaceVisionLanguageModel
from pimm.tasks.language.models.streams import StreamPadding, bucket_length, get_padding_stats, two_stream_attention
from pimm.tasks.language.models.tokens import expand_media
from pimm.tasks.language.models.two_stream import SmallTwoStreamModel
from pimm.tasks.language.models.vision_language import SmallVisionLanguageModel

__all__ = [
    "HuggingFaceCausalLM",
    "HuggingFaceDPO",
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
