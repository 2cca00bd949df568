"""The memory of a LoRA base in 8 and 4 bits, beside bfloat16, and how far its loss moves.

Weights are all that the model holds, with the quantization's scales. They are what stays on a GPU between steps.
"""

import argparse
import json

import torch

from benchmarks.fine_tuning import CHAT, LORA
from pimm.datasets.multimodal import ConversationSample, MultiModalTaskEncoder
from pimm.models.sequence import HuggingFaceCausalLM

CHATS = "configs/smollm/train.jsonl"


def held_bytes(module):
    """The bytes of a module's parameters, with their scales."""
    tensors = []
    for parameter in module.parameters():
        tensors += [parameter, getattr(parameter, "SCB", None)]
        if (state := getattr(parameter, "quant_state", None)) is not None:
            tensors += [state.absmax, state.code, state.state2.absmax, state.state2.code]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", default=CHAT)
    parser.add_argument("--chats", type=int, default=4, help="of the fine-tuning example, for the loss")
    args = parser.parse_args(argv)
    with open(CHATS) as file:
        chats = [ConversationSample(**json.loads(line)) for line in file][: args.chats]
    batch = MultiModalTaskEncoder(args.pretrained)(chats)
    print(f"\nWeights of {args.pretrained} with LoRA, in MB")
    for quantize in (None, "8bit", "4bit"):
        model = HuggingFaceCausalLM(args.pretrained, lora=LORA, dtype="bfloat16", quantize=quantize).eval()
        with torch.no_grad():
            loss = model(batch)["loss"]
        total = held_bytes(model) / 1e6
        layers = held_bytes(model.transformer.get_decoder().layers) / 1e6
        print(
            f"  {quantize or 'bfloat16':<10}{total:>8.1f} in all{layers:>8.1f} in the layers    loss {loss:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
