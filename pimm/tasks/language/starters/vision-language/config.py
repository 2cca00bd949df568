"""Fine-tunes an image+text model with LoRA. Needs the `hf` extra, and downloads the model.

train.jsonl and val.jsonl hold chats about the generated shapes in images/. Put your own in their place.

pimm train --config-file config.py --options save_path=run
pimm export run tuned
"""

from pathlib import Path

pretrained = "HuggingFaceTB/SmolVLM-256M-Instruct"
train_file = str(Path(__file__).with_name("train.jsonl"))
val_file = str(Path(__file__).with_name("val.jsonl"))

lora = dict(r=8, lora_alpha=16, target_modules="all-linear")  # None trains all weights. Then take an lr near 2e-5.
freeze = ["vision_model"]  # Parts of the names of weights that stay as they are.
lr = 1e-3
image_size = 512  # The longest edge. SmolVLM cuts a larger image into tiles of 512, each of 64 tokens.
capacity = 256  # Tokens in a pack. It must hold your longest chat, with its images' tokens.

seed = 0
epoch = 2
batch_size = 1  # Packs.
batch_size_val = 4  # Samples.
num_worker = 0
clip_grad = 1.0

# On a GPU, add dtype="bfloat16".
model = dict(type="HuggingFaceVisionLanguageModel", pretrained=pretrained, lora=lora, freeze=freeze)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.0)
scheduler = dict(type="WarmupCosineLR", warmup=0.05)

# For another family of models, set processor = pretrained: the options differ.
processor = dict(type="AutoProcessor", name=pretrained, size=dict(longest_edge=image_size))
encoder = dict(type="MultiModalTaskEncoder", processor=processor)
data = dict(
    train=dict(type="JsonConversations", path=train_file, encoder=encoder),
    val=dict(type="JsonConversations", path=val_file, encoder=encoder),
    packing=dict(capacity=capacity),
)

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="SequencePackingPadding", every_n=10),
    dict(type="GeneratedAnswers", every_n=10, samples=2),
    dict(type="AnswerEvaluator"),
    dict(type="CheckpointSaver"),
]
