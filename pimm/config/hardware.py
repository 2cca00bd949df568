"""What a config may ask about this machine, to choose its defaults."""


def has_gpu() -> bool:
    """Whether CUDA is available."""
    import torch

    return torch.cuda.is_available()


def has_bfloat16() -> bool:
    """Whether there is a GPU that computes in bfloat16 natively, as those since Ampere do."""
    import torch

    return has_gpu() and torch.cuda.get_device_capability()[0] >= 8
