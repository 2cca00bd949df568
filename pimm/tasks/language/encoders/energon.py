"""Lets Megatron-Energon's own loader use a `MultiModalTaskEncoder`. Energon is imported only on use."""

from functools import cache
from typing import Any

from pimm.tasks.language.encoders.task_encoder import MultiModalTaskEncoder
from pimm.utils.errors import ConfigError


def energon_task_encoder(encoder: MultiModalTaskEncoder) -> Any:
    """A `task_encoder` for Energon's `get_train_dataset` and `get_val_dataset`, with packing and restoring."""
    return _adapter_class()(encoder)


@cache
def _adapter_class() -> type:
    try:
        from megatron.energon import SampleDecoder, TaskEncoder, stateless
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error.name} is not installed. Run: pip install megatron-energon") from None

    class EnergonTaskEncoder(TaskEncoder):
        def __init__(self, encoder: MultiModalTaskEncoder) -> None:
            super().__init__()
            self.encoder = encoder
            # Its default decoder makes tensors, which have lost the EXIF orientation.
            self.decoder = SampleDecoder(image_decode="pil")

        def __reduce__(self) -> tuple[Any, ...]:
            return energon_task_encoder, (self.encoder,)

        @stateless(restore_seeds=True)
        def encode_sample(self, sample: Any) -> Any:
            return self.encoder.encode_sample(sample)

        def select_samples_to_pack(self, samples: list[Any]) -> list[list[Any]]:
            return self.encoder.select_samples_to_pack(samples)

        @stateless
        def pack_selected_samples(self, samples: list[Any]) -> Any:
            return self.encoder.pack_selected_samples(samples)

        @stateless
        def batch(self, samples: list[Any]) -> Any:
            return self.encoder.batch(samples)

        @stateless
        def encode_batch(self, batch: Any) -> dict[str, Any]:
            return self.encoder.encode_batch(batch) | {"__restore_key__": batch.__restore_key__}

    return EnergonTaskEncoder
