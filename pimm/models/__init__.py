"""Models, heads and losses."""

from pimm.models.builder import LOSSES, MODELS, build_model

__all__ = ["LOSSES", "MODELS", "build_model"]
