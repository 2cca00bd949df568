"""Import this before torch: a CPU-only torch then has a device "cuda", whose operators run on the CPU."""

import collections
import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path


def _built_library():
    """`cuda.cpp`, compiled against the installed torch. The first build takes about 12 seconds."""
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    source = Path(__file__).with_suffix(".cpp")
    key = hashlib.sha1(source.read_bytes() + (torch_folder / "version.py").read_bytes()).hexdigest()[:12]
    built = Path(tempfile.gettempdir(), f"pretend_cuda_{os.getuid()}_{key}.so")
    if not built.exists():
        partial = f"{built}.{os.getpid()}"
        paths = [f"-I{torch_folder}/include", f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib"]
        command = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", source, "-o", partial, *paths, "-lc10", "-ltorch_cpu"]
        subprocess.run(command, check=True)
        os.replace(partial, built)
    return ctypes.CDLL(str(built))


assert "torch" not in sys.modules, "The pretend GPU must be imported before torch."
library = _built_library()
library.pretend_launches.restype = ctypes.c_long
library.pretend_pinned.restype = ctypes.c_size_t

import torch  # noqa: E402
import torch._dynamo  # noqa: E402  It lists the functions of torch.cuda, so it comes before they are replaced.
import torch.nn.attention.varlen  # noqa: E402

#: How often the host would have waited for the device, by (kind, operator, "folder/file.py:line").
waits = collections.Counter()
#: The number of operators launched so far.
launches = library.pretend_launches
pinned_bytes = library.pretend_pinned

_PID = os.getpid()
_H100 = types.SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    memory_clock_rate=2619000,
    memory_bus_width=5120,
    clock_rate=1980000,
    L2_cache_size=50 << 20,
)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _count_wait(kind, operator):
    frame = sys._getframe(1)
    while frame.f_back and ("/torch/" in frame.f_code.co_filename or frame.f_code.co_filename == __file__):
        frame = frame.f_back
    file = "/".join(Path(frame.f_code.co_filename).parts[-2:])
    waits[kind.decode(), operator.decode(), f"{file}:{frame.f_lineno}"] += 1


def _uncounted_sizes(starts):
    """The real kernel reads these on the device."""
    earlier = waits.copy()
    sizes = starts.diff().tolist()
    waits.clear()
    waits.update(earlier)
    return sizes


def _varlen_attn(q, k, v, starts_q, starts_k, most_q, most_k, *, scale=None, window_size=(-1, -1), enable_gqa=False):
    """Variable-length flash attention: what its kernel demands, and its result."""
    assert q.dtype == k.dtype == v.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] % 8 == 0
    assert starts_q.dtype == starts_k.dtype == torch.int32 and starts_q.is_cuda and starts_k.is_cuda
    assert enable_gqa or q.shape[1] == k.shape[1]
    sizes_q = _uncounted_sizes(starts_q)
    sizes_k = _uncounted_sizes(starts_k)
    assert max(sizes_q) <= most_q and max(sizes_k) <= most_k
    left, right = window_size
    parts = []
    for sequence in zip(q.split(sizes_q), k.split(sizes_k), v.split(sizes_k), strict=True):
        mask = torch.ones(len(sequence[0]), len(sequence[1]), dtype=torch.bool, device=q.device)
        if right == 0:
            mask = mask.tril()
        if left != -1:
            mask = mask.triu(-left)
        heads_first = [tensor.transpose(0, 1)[None] for tensor in sequence]
        attended = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True)
        parts.append(attended[0])
    return torch.cat(parts, 1).transpose(0, 1).contiguous()


def _softmax(operator, x, dim, widens):
    x = (x.float() if widens else x).contiguous()
    return operator.out(x, dim, False, out=torch.empty_like(x))


def _softmax_backward(operator, gradient, output, dim, dtype):
    out_name = operator.out._schema.arguments[-1].name
    return operator.out(gradient, output, dim, output.dtype, **{out_name: torch.empty_like(output)}).to(dtype)


def _histc(x, *args):
    return torch.ops.aten.histc.out(x.float(), *args, out=x.new_empty(0, dtype=torch.float32)).to(x.dtype)


def _cuda_only_kernels():
    """What CUDA's kernels take and the CPU's do not."""
    kernels = torch.library.Library("aten", "IMPL", "CUDA")
    for name in ("_softmax", "_log_softmax"):
        backward = f"{name}_backward_data"
        kernels.impl(name, functools.partial(_softmax, getattr(torch.ops.aten, name)))
        kernels.impl(backward, functools.partial(_softmax_backward, getattr(torch.ops.aten, backward)))
    kernels.impl("histc", _histc)
    return kernels


def _lazy_init():
    if os.getpid() != _PID:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")


def _rng_state(*args):
    _lazy_init()
    return torch.zeros(16, dtype=torch.uint8)


def nothing(*args, **options):
    return 0


class Stream:
    """A stream or an event. Every operator has finished when its call returns, so nothing is ever pending."""

    wait_stream = wait_event = record = wait = nothing

    def __init__(self, *args, **options):
        self.device = torch.device("cuda", 0)

    def synchronize(self):
        _count_wait(b"wait", b"synchronize")

    def record_event(self, *args):
        return Stream()

    def query(self):
        return True


class _Context(contextlib.nullcontext):
    def __init__(self, *args):
        super().__init__()


_kernels = _cuda_only_kernels()
library.pretend_install(_count_wait)
vars(torch.cuda).update(
    set_device=nothing,
    current_device=nothing,
    manual_seed=nothing,
    manual_seed_all=nothing,
    set_rng_state=nothing,
    get_rng_state=_rng_state,
    empty_cache=nothing,
    memory_allocated=nothing,
    max_memory_allocated=nothing,
    reset_peak_memory_stats=nothing,
    memory_reserved=nothing,
    is_current_stream_capturing=nothing,
    _lazy_init=_lazy_init,
    is_available=lambda: True,
    is_initialized=lambda: os.getpid() == _PID,
    is_bf16_supported=lambda *args, **options: True,
    device_count=lambda: 1,
    get_device_name=lambda *args, **options: "Pretend H100",
    get_device_capability=lambda *args, **options: (9, 0),
    get_device_properties=lambda *args, **options: _H100,
    synchronize=lambda *args: Stream().synchronize(),
    Stream=Stream,
    Event=Stream,
    current_stream=Stream,
    stream=_Context,
    device=_Context,
)
torch.Tensor.record_stream = nothing
torch.autograd.set_multithreading_enabled(False)
torch.nn.attention.varlen.varlen_attn = _varlen_attn
torch.backends.cuda.is_flash_attention_available = lambda: True
