"""Loads a transformers model from a name, a folder, an adapter or a config, as it was when the run began."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from pimm.config.config import plain
from pimm.models.lora import Adapter
from pimm.parallel.building import loads_weight_by_weight
from pimm.tasks.language.hub import find_file, pinned_revision, require_file, source_name
from pimm.utils.errors import ConfigError, import_extra
from pimm.utils.records import remember

TEXT_MODEL = "AutoModelForCausalLM"
IMAGE_TEXT_MODEL = "AutoModelForImageTextToText"

_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
_ADAPTER_CONFIG = "adapter_config.json"


class Loaded(NamedTuple):
    """A model of transformers, and those of its parameters that loading it again would give."""

    model: Any
    reloadable: list[nn.Parameter]


class Pretrained:
    """A model on the Hub or in a folder. Where that holds a LoRA adapter, `name` is its base, and `adapter` is set.

    The base's revision and its two config files are recorded in the run, and the recorded ones are used.
    """

    def __init__(self, pretrained: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = source_name(pretrained)
        self.revision = pinned_revision(self.name, revision)
        self.adapter: Adapter | None = None
        if not find_file(self.name, _CONFIG, self.revision) and find_file(self.name, _ADAPTER_CONFIG, self.revision):
            self.adapter = _read_adapter(self.name, self.revision)
            self.name = source_name(self.adapter.config.base_model_name_or_path)
            self.revision = pinned_revision(self.name, self.adapter.config.revision)
        require_file(self.name, _CONFIG, self.revision)
        current = {filename: self._read(filename) for filename in (_CONFIG, _GENERATION_CONFIG)}
        self._files: dict[str, str | None] = remember(f"model_files:{self.name}", lambda: current)
        self._changed = [filename for filename in current if current[filename] != self._files[filename]]

    def _read(self, filename: str) -> str | None:
        path = find_file(self.name, filename, self.revision)
        return None if path is None else path.read_text(encoding="utf-8")

    def has_vision(self) -> bool:
        return '"vision_config"' in (self._files[_CONFIG] or "")

    def load(self, auto_class: str, changes: Mapping[str, Any], dtype: torch.dtype, trust_remote_code: bool) -> Loaded:
        """The base, with `changes` to its config."""
        transformers = import_extra("transformers", "hf")
        # Left on, transformers fetches kernels from the Hub, and picks others at each switch to or from evaluation.
        options = dict(dtype=dtype, trust_remote_code=trust_remote_code, revision=self.revision, use_kernels=False)
        try:
            with self._recorded_files() as folder, _tensor_by_tensor() if loads_weight_by_weight() else nullcontext():
                if _CONFIG in self._changed:
                    options["config"] = transformers.AutoConfig.from_pretrained(folder, **plain(changes))
                else:
                    options |= plain(changes)
                auto = getattr(transformers, auto_class)
                model, report = auto.from_pretrained(self.name, output_loading_info=True, **options)
                if _GENERATION_CONFIG in self._changed and self._files[_GENERATION_CONFIG] is not None:
                    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"cannot load pretrained={self.name!r} with {auto_class}. {cause}") from error
        fresh = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
        return Loaded(model, [parameter for key, parameter in model.named_parameters() if key not in fresh])

    @contextmanager
    def _recorded_files(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as folder:
            for filename, text in self._files.items():
                if text is not None:
                    Path(folder, filename).write_text(text, encoding="utf-8")
            yield folder


def _read_adapter(name: str, revision: str | None) -> Adapter:
    peft = import_extra("peft", "hf")
    try:
        config = peft.PeftConfig.from_pretrained(name, revision=revision)
        weights = peft.load_peft_weights(name, device="cpu", revision=revision)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot load the adapter pretrained={name!r}: {error}") from error
    if not isinstance(config, peft.LoraConfig) or not config.base_model_name_or_path:
        raise ConfigError(f"The adapter pretrained={name!r} must be LoRA, and name its base_model_name_or_path.")
    return Adapter(config, weights)


def new_model(auto_class: str, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Loaded:
    """A model with random weights, from a config of transformers or a dict with its `model_type`."""
    transformers = import_extra("transformers", "hf")
    if isinstance(config, Mapping) and "model_type" in config:
        config = transformers.AutoConfig.for_model(**plain(config))
    if not isinstance(config, transformers.PretrainedConfig):
        raise ConfigError("Give pretrained='name or folder', or config=dict(model_type='llama', ...).")
    return Loaded(
        getattr(transformers, auto_class).from_config(config, dtype=dtype, trust_remote_code=trust_remote_code), []
    )


def adopt_model(model: Any) -> Loaded:
    """A model that the user has built."""
    if getattr(model, "use_kernels", False):
        model.use_kernels = False
    return Loaded(model, [])


@contextmanager
def _tensor_by_tensor() -> Iterator[None]:
    """Left to itself, transformers reads ahead on other threads, and maps each file until it has read them all."""
    from unittest.mock import patch

    from safetensors import safe_open

    def open_unmapped(*args: Any, **options: Any) -> Any:
        if "backend" in options:
            options["backend"] = "pread"
        return safe_open(*args, **options)

    with (
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        patch("transformers.modeling_utils.safe_open", open_unmapped),
    ):
        yield
