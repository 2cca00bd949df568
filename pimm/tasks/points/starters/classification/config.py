"""A classifier of points on spirals. `pimm config config.py` shows every key.

pimm check config.py
pimm train config.py
"""

custom_imports = dict(imports=["my_dataset", "my_hooks", "my_model"])

seed = 0
epoch = 40
batch_size = 64
batch_size_val = batch_size_test = 256
num_worker = 0
lr = 1e-2  # Override it with --options lr=3e-3.
num_classes = 3

model = dict(type="MyClassifier", num_classes=num_classes, width=64)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.01)
scheduler = dict(type="CosineAnnealingLR")

data = dict(
    num_classes=num_classes,
    train=dict(type="MySpirals", arms=num_classes, size=4096, seed=0, jitter=0.02),
    val=dict(type="MySpirals", arms=num_classes, size=512, seed=1),
    test=dict(type="MySpirals", arms=num_classes, size=512, seed=2),
)
test = dict(type="ClsTester")

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="MyLowestLoss"),
    dict(type="ClsEvaluator"),
    dict(type="CheckpointSaver"),
]
