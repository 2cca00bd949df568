"""Image+text samples, from raw to the batches that a model takes."""

from pimm.datasets.packing.packer import greedy_knapsack
from pimm.tasks.language.encoders.base import SampleEncoder
from pimm.tasks.language.encoders.collator import TokenCollator
from pimm.tasks.language.encoders.config import ImageToken, MultiModalSampleConfig
from pimm.tasks.language.encoders.conversations import (
    CaptioningSampleEncoder,
    ConversationSampleEncoder,
    VQASampleEncoder,
)
from pimm.tasks.language.encoders.documents import (
    CompletionSampleEncoder,
    InterleavedSampleEncoder,
    SimilarityInterleavedEncoder,
    TextSampleEncoder,
)
from pimm.tasks.language.encoders.energon import energon_task_encoder
from pimm.tasks.language.encoders.preference import PreferenceEncoder
from pimm.tasks.language.encoders.processors import ByteTokenizer, TileImageProcessor
from pimm.tasks.language.encoders.samples import (
    CaptioningSample,
    CompletionSample,
    ConversationSample,
    ImageTextRawBatch,
    ImageTextSample,
    InterleavedSample,
    PackedImageTextRawBatch,
    PackedImageTextSample,
    PreferenceSample,
    Sample,
    SimilarityInterleavedSample,
    TextSample,
    VQASample,
)
from pimm.tasks.language.encoders.sequences import convert_to_packed, predict_seq_len
from pimm.tasks.language.encoders.task_encoder import MultiModalTaskEncoder
from pimm.tasks.language.encoders.text import Piece
from pimm.tasks.language.encoders.two_stream import TwoStreamCollator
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
    "PreferenceEncoder",
    "PreferenceSample",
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
