"""Image+text samples, from raw to the batches that a model takes."""

from pimm.datasets.multimodal.collator import TokenCollator
from pimm.datasets.multimodal.config import ImageToken, MultiModalSampleConfig
from pimm.datasets.multimodal.encoders import (
    CaptioningSampleEncoder,
    CompletionSampleEncoder,
    ConversationSampleEncoder,
    InterleavedSampleEncoder,
    SampleEncoder,
    SimilarityInterleavedEncoder,
    TextSampleEncoder,
    VQASampleEncoder,
)
from pimm.datasets.multimodal.energon import energon_task_encoder
from pimm.datasets.multimodal.processors import ByteTokenizer, TileImageProcessor
from pimm.datasets.multimodal.samples import (
    CaptioningSample,
    CompletionSample,
    ConversationSample,
    ImageTextRawBatch,
    ImageTextSample,
    InterleavedSample,
    PackedImageTextRawBatch,
    PackedImageTextSample,
    Sample,
    SimilarityInterleavedSample,
    TextSample,
    VQASample,
)
from pimm.datasets.multimodal.sequences import convert_to_packed, predict_seq_len
from pimm.datasets.multimodal.task_encoder import MultiModalTaskEncoder
from pimm.datasets.multimodal.text import Piece
from pimm.datasets.multimodal.two_stream import TwoStreamCollator
from pimm.datasets.packing.packer import greedy_knapsack
from pimm.utils.packed import PackedSeqParams

__all__ = [
    "ByteTokenizer",
    "CaptioningSample",
    "CaptioningSampleEncoder",
    "CompletionSample",
    "CompletionSampleEncoder",
    "ConversationSample",
    "ConversationSampleEncoder",
    "ImageTextRawBatch",
    "ImageTextSample",
    "ImageToken",
    "InterleavedSample",
    "InterleavedSampleEncoder",
    "MultiModalSampleConfig",
    "MultiModalTaskEncoder",
    "PackedImageTextRawBatch",
    "PackedImageTextSample",
    "PackedSeqParams",
    "Piece",
    "Sample",
    "SampleEncoder",
    "SimilarityInterleavedEncoder",
    "SimilarityInterleavedSample",
    "TextSample",
    "TextSampleEncoder",
    "TileImageProcessor",
    "TokenCollator",
    "TwoStreamCollator",
    "VQASample",
    "VQASampleEncoder",
    "convert_to_packed",
    "energon_task_encoder",
    "greedy_knapsack",
    "predict_seq_len",
]
