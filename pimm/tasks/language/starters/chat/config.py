"""Fine-tunes a chat model with LoRA. Needs the `hf` extra, and downloads the model.

train.jsonl holds generated unit conversions. Put your own chats in its place, and any held-out ones in val.jsonl.

pimm train config.py --options save_path=run
pimm export run tuned
"""

from pathlib import Path

from pimm.config import has_bfloat16, has_gpu

pretrained = "HuggingFaceTB/SmolLM2-135M-Instruct"  # A name on the Hub, a folder, or an adapter to go on from.
here = Path(__file__).parent
train_file = str(here / "train.jsonl")
val_file = str(here / "val.jsonl") if (here / "val.jsonl").exists() else None
holdout = 0.1  # Without val_file, this share of the records is held out, and 1,000 at most.
extend_template = False  # True writes tools, a system message and reasoning where the model's template knows none.
added_tokens = None  # A list of texts that become one new token each, such as ["<plan>"].

lora = dict(r=16, lora_alpha=32, target_modules="all-linear")  # None trains all weights.
quantize = None  # "4bit" or "8bit" shrinks the frozen weights. Needs the `quantize` extra.
lr = 2e-5 if lora is None else 2e-4

device = "auto"
on_gpu = device != "cpu" and has_gpu()
dtype = "bfloat16" if on_gpu and has_bfloat16() else "float32"
capacity = "auto"  # Tokens in a pack. "auto" holds the longest chat, and at least min_capacity.
min_capacity = 2048 if on_gpu else 512

seed = 0
epoch = 1
batch_size = 1  # Packs a step, over all GPUs.
batch_size_val = 4  # Samples.
num_worker = 2 if on_gpu else 0
clip_grad = 1.0

model = dict(type="HuggingFaceCausalLM", pretrained=pretrained, lora=lora, quantize=quantize, dtype=dtype, packed=None)
optimizer = dict(type="AdamW", lr=lr, weight_decay=0.0)
scheduler = dict(type="WarmupCosineLR", warmup=0.05)

encoder = dict(
    type="MultiModalTaskEncoder",
    tokenizer=pretrained,
    added_tokens=added_tokens,
    multimodal_sample_config=dict(extend_template=extend_template),
)
training = dict(type="JsonConversations", path=train_file, holdout=0 if val_file else holdout, encoder=encoder)
validation = dict(training, path=val_file or train_file, held_out=not val_file)
data = dict(train=training, val=validation, packing=dict(capacity=capacity, min_capacity=min_capacity))

hooks = [
    dict(type="CheckpointLoader"),
    dict(type="IterationTimer"),
    dict(type="InformationWriter"),
    dict(type="SequencePackingPadding", every_n=10),
    dict(type="GeneratedAnswers", every_n=100, samples=2, run_at_start=True),
    dict(type="AnswerEvaluator"),
    dict(type="CheckpointSaver"),
]
