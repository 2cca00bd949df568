"""A pretend GPU: a CPU build of torch gets a device `cuda:0` whose tensors hold real values.

It refuses mixed devices, uses CUDA's autocast lists and its choice of fused optimizers, tracks pinned memory, and
counts launches and the host's waits. It cannot show time, real memory, a kernel's limits on dtype and shape, races
between streams, CUDA's generator, cuDNN, `SyncBatchNorm` or `compile`.

It must be loaded before torch, so a test hands `on_pretend_gpu` a function to call in a process of its own. There,
`tests.pretend_gpu.cuda` has the counters `launches()` and `waits`.
"""

import importlib.metadata
import inspect
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_TORCH = "2.13."


def on_pretend_gpu(function, *args, ranks=1, timeout=600):
    """Call a module-level `function(*args)` where CUDA seems present. Returns its result, or a list for several ranks.

    The arguments and the result are pickled, so tensors among them belong on the CPU.
    """
    import pytest
    import torch

    if torch.version.cuda or not importlib.metadata.version("torch").startswith(_TORCH) or not shutil.which("g++"):
        pytest.skip(f"the pretend GPU needs g++ and a CPU build of torch {_TORCH}x")
    module = ".".join(Path(inspect.getfile(function)).resolve().relative_to(_ROOT).with_suffix("").parts)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "arguments").write_bytes(pickle.dumps(args))
        command = [sys.executable, "-m", "tests.pretend_gpu.call", module, function.__name__, folder]
        processes = [subprocess.Popen(command, env=_environment(rank, ranks)) for rank in range(ranks)]
        try:
            statuses = [process.wait(timeout) for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert statuses == [0] * ranks, "see the captured stderr"
        results = [pickle.loads(Path(folder, f"result{rank}").read_bytes()) for rank in range(ranks)]
    return results[0] if ranks == 1 else results


def _environment(rank, ranks):
    paths = [str(_ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = dict(os.environ, PYTHONPATH=os.pathsep.join(paths))
    if ranks > 1:
        variables.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")
    return variables
