"""The process that `on_pretend_gpu` starts. Its arguments: a module, a function in it, and a folder to share."""

import os
import pickle
import sys
from importlib import import_module
from pathlib import Path


def main(module, function, folder):
    import_module("tests.pretend_gpu.cuda")
    sys.modules["bitsandbytes"] = None  # diffusers and peft import it if it is there, and it needs the real CUDA.
    import torch

    torch.set_num_threads(1)
    rank = int(os.environ.get("RANK", 0))
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        import_module("tests.pretend_gpu.nccl")
        torch.distributed.init_process_group("nccl", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    arguments = pickle.loads(Path(folder, "arguments").read_bytes())
    result = getattr(import_module(module), function)(*arguments)
    Path(folder, f"result{rank}").write_bytes(pickle.dumps(result))
    if ranks > 1:
        import_module("pimm.utils.comm").synchronize()
    sys.stdout.flush()
    os._exit(0)  # At an ordinary exit, torch would tear down a device that is not there.


if __name__ == "__main__":
    main(*sys.argv[1:])
