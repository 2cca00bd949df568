"""Fine-tunes a chat model with LoRA. Needs the `hf` extra, and downloads the model.

train.jsonl and val.jsonl hold generated unit conversions. Put your own chats in their place.

pimm train --config-file config.py --options save_path=run
pimm export run tuned
"""

from pathlib import Path

pretrained = "HuggingFaceTB/SmolLM2-135M-Instruct"
train_file = str(Path(__file__).with_name("train.jsonl"))
val_file = str(Path(__file__).with_name("val.jsonl"))

lora = dict(r=8, lora_alpha=16, target_modules="all-linear")  # None trains all weights. Then take an lr near 2e-5.
lr = 5e-4
capacity = 512  # Tokens in a pack. It must hold your longest chat.

seed = 0
epoch = 2
batch_size = 1  # Packs.
batch_size_val = 4  # Samples.
num_worker = 0
clip_grad = 1.0

model = dict(type="HuggingFaceCausalLM", pretrained=pretrained, lora=lora, packed=None)  # On a GPU: dtype="bfloat16".
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.0)
scheduler = dict(type="WarmupCosineLR", warmup=0.05)

encoder = dict(type="MultiModalTaskEncoder", tokenizer=pretrained)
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
