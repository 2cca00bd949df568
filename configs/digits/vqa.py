"""A small vision-language model answers questions about handwritten digits, read from tar shards and packed."""

from pimm.datasets.sources import write_digit_questions

_base_ = ["../_base_/default_runtime.py"]

data_root = str(write_digit_questions())

seed = 0
epoch = 8
batch_size = 2  # Packs.
batch_size_val = 128  # Samples.
num_worker = 0
lr = 3e-3
clip_grad = 1.0

model = dict(type="SmallVisionLanguageModel", vocab_size=259, width=64, depth=2, tile_size=8, patch_size=8)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.05)
scheduler = dict(type="OneCycleLR", max_lr=lr, pct_start=0.1)

shards = dict(
    type="WebDatasetShards",
    sample_type="VQASample",
    field_map=dict(image="png", context="json[question]", answers="json[answer]"),
    encoder=dict(
        type="MultiModalTaskEncoder",
        tokenizer="ByteTokenizer",
        image_processor=dict(type="TileImageProcessor", tile_size=8),
        num_image_embeddings_per_tile=1,
    ),
)
data = dict(
    train=dict(shards, shards=f"{data_root}/train-{{000..005}}.tar"),
    val=dict(shards, shards=f"{data_root}/val-{{000..001}}.tar"),
    packing=dict(capacity=512),
)
test = None

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="SequencePackingPadding", every_n=100),
    dict(type="AnswerEvaluator", metric="answer_accuracy"),
    dict(type="CheckpointSaver"),
]
