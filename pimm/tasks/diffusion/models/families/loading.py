"""Finds the family of a pipeline, and loads the pipeline."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from pimm.tasks.diffusion.models.families.base import PIPELINE_FAMILIES, PipelineFamily, Recipe
from pimm.tasks.diffusion.models.families.cosmos import Cosmos, CosmosPredict2Video
from pimm.tasks.diffusion.models.families.cosmos_2_5 import CosmosPredict25
from pimm.tasks.diffusion.models.families.ddpm import UnconditionalUNet
from pimm.tasks.diffusion.models.families.flux import Flux
from pimm.tasks.diffusion.models.families.sd3 import StableDiffusion3
from pimm.tasks.diffusion.models.families.sdxl import StableDiffusionXL
from pimm.tasks.diffusion.models.families.stable_diffusion import StableDiffusion
from pimm.tasks.diffusion.models.families.wan import Wan
from pimm.tasks.diffusion.models.families.wan_image import WanImageToVideo
from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError, import_extra
from pimm.utils.records import remember

BUILT_IN_FAMILIES: dict[str, type[PipelineFamily]] = {
    "DDPMPipeline": UnconditionalUNet,
    "DDIMPipeline": UnconditionalUNet,
    "StableDiffusionPipeline": StableDiffusion,
    "StableDiffusionXLPipeline": StableDiffusionXL,
    "StableDiffusion3Pipeline": StableDiffusion3,
    "FluxPipeline": Flux,
    "WanPipeline": Wan,
    "WanImageToVideoPipeline": WanImageToVideo,
    "Cosmos2TextToImagePipeline": Cosmos,
    "Cosmos2VideoToWorldPipeline": CosmosPredict2Video,
    "Cosmos2_5_PredictBasePipeline": CosmosPredict25,
}


@dataclass(frozen=True)
class PipelineSource:
    """Where a pipeline comes from. `revision` and `variant` are those of `from_pretrained`."""

    pretrained: str
    revision: str | None = None
    variant: str | None = None

    def pinned(self) -> "PipelineSource":
        """With the commit that a name on the hub stood for when the run began."""
        if os.path.isdir(self.pretrained):
            return self
        diffusers = import_extra("diffusers", "diffusion")

        def find_commit() -> str | None:
            options = {"revision": self.revision, "return_commit_hash": True}
            return diffusers.DiffusionPipeline.load_config(self.pretrained, **options)[1]

        with self._explaining():
            commit = remember(f"diffusion_commit/{self.pretrained}@{self.revision}", find_commit)
        return replace(self, revision=commit or self.revision)

    def load_family(
        self, shift: float | None, recipe: Mapping[str, Any], trained_dtype: torch.dtype, frozen_dtype: torch.dtype
    ) -> PipelineFamily:
        """The pipeline's family, with the pipeline loaded.

        The network that trains has `trained_dtype`, the text encoders and a second network `frozen_dtype`, and all
        else float32.
        """
        diffusers = import_extra("diffusers", "diffusion")
        with self._explaining():
            config = diffusers.DiffusionPipeline.load_config(self.pretrained, revision=self.revision)
            family = _family_of(config["_class_name"], self.pretrained)
            settings = _recipe_of(family, recipe, config["_class_name"])
            frozen = dict.fromkeys([*family.text_encoders, "transformer", "transformer_2"], frozen_dtype)
            dtypes = {"default": torch.float32, **frozen, family.trained_component(settings, config): trained_dtype}
            pipeline = family.load(self.pretrained, dtype=dtypes, revision=self.revision, variant=self.variant)
        return family(pipeline, family.read_schedule(pipeline, shift), settings)

    def load_network(self, family: PipelineFamily, dtype: torch.dtype) -> nn.Module:
        """A fresh copy of the network that trains."""
        kind = type(getattr(family.pipeline, family.network))
        options = {"subfolder": family.network, "revision": self.revision, "variant": self.variant}
        return kind.from_pretrained(self.pretrained, dtype=dtype, **options)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(
                f"cannot load pretrained={self.pretrained!r}. Give a diffusers pipeline: its name on the hub, or the "
                f"folder with its model_index.json. {cause}"
            ) from error


def _family_of(name: str, pretrained: str) -> type[PipelineFamily]:
    families = BUILT_IN_FAMILIES | PIPELINE_FAMILIES.module_dict
    if name not in families:
        raise ConfigError(
            f"{pretrained} holds a {name}, and pimm knows {', '.join(families)}. Subclass "
            f"pimm.models.diffusion.PipelineFamily, decorate it with @PIPELINE_FAMILIES.register_module({name!r}), "
            "and name its module in custom_imports. docs/diffusion-reference.md has an example."
        )
    return families[name]


def _recipe_of(family: type[PipelineFamily], recipe: Mapping[str, Any], name: str) -> Recipe:
    if problems := argument_problems(family.recipe_type, recipe):
        raise ConfigError(f"recipe of a {name}: {problems[0]}")
    return family.recipe_type(**recipe)
