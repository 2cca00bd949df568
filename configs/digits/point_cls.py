"""A small PointNet on handwritten digits, each a cloud of its inked pixels."""

_base_ = ["../_base_/default_runtime.py"]

seed = 0
epoch = 30
batch_size = 32
batch_size_val = 128
num_worker = 0
lr = 5e-3

model = dict(type="DigitsPointNet", num_classes=10, width=128)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.01)
scheduler = dict(type="CosineAnnealingLR")

data = dict(
    num_classes=10,
    names=[str(digit) for digit in range(10)],
    train=dict(type="DigitsPointCloud", split="train", jitter=0.02),
    val=dict(type="DigitsPointCloud", split="val"),
    test=dict(type="DigitsPointCloud", split="val"),
)
test = dict(type="ClsTester")

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="ClsEvaluator"),
    dict(type="CheckpointSaver"),
]
