"""Packed fine-tuning of SmolLM2-135M-Instruct on chats in a JSON Lines file. Needs the `hf` extra, and downloads it.

The file beside this one holds generated unit conversions. For your own: --options train_file=...
"""

from pathlib import Path

_base_ = ["../_base_/default_runtime.py"]

pretrained = "HuggingFaceTB/SmolLM2-135M-Instruct"
train_file = str(Path(__file__).with_name("train.jsonl"))
val_file = None  # Without it, a tenth of the records is held out.

seed = 0
epoch = 1
batch_size = 2  # Packs.
batch_size_val = 4  # Samples.
num_worker = 0
lr = 1e-4
clip_grad = 1.0

model = dict(type="HuggingFaceCausalLM", pretrained=pretrained)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.0)
scheduler = dict(type="OneCycleLR", max_lr=lr, pct_start=0.2)

encoder = dict(type="MultiModalTaskEncoder", tokenizer=pretrained)
training = dict(type="JsonConversations", path=train_file, holdout=0 if val_file else 0.1, encoder=encoder)
validation = dict(training, path=val_file or train_file, held_out=not val_file)
data = dict(train=training, val=validation, packing=dict(capacity="auto", min_capacity=512))
test = None

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="SequencePackingPadding", every_n=5),
    dict(type="AnswerEvaluator"),
    dict(type="CheckpointSaver"),
]
