"""Every config that Pointcept ships."""

from collections.abc import Mapping

import pytest
import torch

import pimm
from pimm.config import load_config
from pimm.engines.defaults import check_components
from pimm.utils.arguments import is_builtin

REGISTRIES = ("MODELS", "LOSSES", "DATASETS", "TRANSFORMS", "HOOKS", "TESTERS", "TRAINERS")


def components(node):
    """Each dict(type=...) and its registry. An adopted model may have more, so only its backbone and losses count."""
    if isinstance(node, Mapping) and "type" in node:
        registry = next((r for r in (getattr(pimm, name) for name in REGISTRIES) if r.get(node["type"])), None)
        assert registry is not None, f"{node['type']} does not resolve"
        yield registry, node
        if registry is pimm.MODELS and not is_builtin(registry.get(node["type"])):
            node = [node.get("backbone"), *node.get("criteria", ())]
    if isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from components(child)


@pytest.mark.slow
def test_all_resolve_and_most_plain_ptv3_ones_need_nothing_adopted(pointcept):
    files = [file for file in (pointcept / "configs").rglob("*.py") if "_base_" not in file.parts]
    plain, ours, wholly_ours, built = 0, 0, 0, set()
    for file in files:
        cfg = load_config(file, {"custom_imports.imports": "pimm.compat.pointcept"})
        check_components(cfg)
        found = list(components([cfg.model, cfg.data, cfg.hooks, cfg.train, cfg.test]))
        built_in = [(registry, entry) for registry, entry in found if is_builtin(registry.get(entry["type"]))]
        for registry, entry in built_in:
            assert not registry.problems(entry, str(file), ["cfg", "model"])
            if (
                registry in (pimm.TRANSFORMS, pimm.LOSSES, pimm.MODELS)
                and "backbone" not in entry
                and repr(entry) not in built
            ):
                built.add(repr(entry))
                with torch.device("meta"):
                    registry.build(entry, where=str(file))
        wholly_ours += len(built_in) == len(found)
        backbone = cfg.model.get("backbone", {}).get("type")
        if cfg.model.type in ("DefaultSegmentorV2", "DefaultClassifier") and backbone in ("PT-v3m1", "PT-v3m2"):
            plain, ours = plain + 1, ours + (len(built_in) == len(found))
    assert (len(files), plain, ours) == (284, 72, 70)
    assert wholly_ours >= 97
