"""Keeps the import paths of modules that have moved working, in users' programs and in stored configs."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: A former module, and the modules that now hold its names.
MOVED: dict[str, tuple[str, ...]] = {
    # Point clouds.
    "pimm.datasets.cloud_files": ("pimm.datasets.points.folders",),
    "pimm.datasets.defaults": ("pimm.datasets.points.defaults",),
    "pimm.models.heads": ("pimm.models.points.heads",),
    "pimm.models.losses": ("pimm.models.points.losses",),
    "pimm.models.pointnet": ("pimm.models.points.pointnet",),
    "pimm.models.voxel_pool": ("pimm.models.points.voxel_pool",),
    # Pointcept's own paths, for the models and configs that were written for it.
    "pimm.datasets.preprocessing": (),
    "pimm.datasets.preprocessing.scannet": (),
    "pimm.datasets.preprocessing.scannet.meta_data": (),
    "pimm.datasets.preprocessing.scannet.meta_data.scannet200_constants": ("pimm.datasets.points.labels",),
    "pimm.models.modules": ("pimm.models.points.point",),
    "pimm.models.utils": ("pimm.models.points.point",),
    "pimm.models.utils.misc": ("pimm.models.points.point",),
    "pimm.models.utils.structure": ("pimm.models.points.point",),
    # Language, image+text and diffusion.
    "pimm.datasets.prompt_video": ("pimm.datasets.video.files",),
    "pimm.datasets.video_files": ("pimm.datasets.video.clips",),
    # Loading.
    "pimm.datasets.batches": ("pimm.datasets.loading.batches",),
    "pimm.datasets.custom": ("pimm.datasets.loading.custom",),
    "pimm.datasets.digit_images": ("pimm.datasets.examples.digit_images",),
    "pimm.datasets.digits": ("pimm.datasets.examples.digits",),
    "pimm.datasets.evaluation": ("pimm.datasets.loading.evaluation",),
    "pimm.datasets.feed": ("pimm.datasets.protocol", "pimm.datasets.loading.feed"),
    "pimm.datasets.loader": ("pimm.datasets.loading.fetch", "pimm.datasets.loading.indexed"),
    "pimm.datasets.nested": ("pimm.utils.nested",),
    "pimm.datasets.order": ("pimm.datasets.loading.order",),
    "pimm.datasets.replay.one_pass": ("pimm.datasets.replay.threaded",),
    "pimm.datasets.samples": ("pimm.datasets.loading.samples",),
    "pimm.datasets.stream": ("pimm.datasets.loading.stream",),
    "pimm.datasets.workers": ("pimm.utils.torch_compat", "pimm.datasets.loading.workers"),
    # The engine.
    "pimm.engines.account": ("pimm.engines.summary",),
    "pimm.engines.folder": ("pimm.engines.run_dir",),
    "pimm.engines.inference": ("pimm.models.diffusion.scoring", "pimm.parallel.fsdp", "pimm.utils.nested"),
    "pimm.engines.parallel": ("pimm.utils.torch_compat", "pimm.parallel.fsdp", "pimm.parallel.parallel"),
    "pimm.engines.saving": ("pimm.engines.sync", "pimm.engines.checkpoints"),
    "pimm.engines.trial": (),
    "pimm.engines.trial.prints": ("pimm.engines.check.digests",),
    "pimm.engines.trial.rehearsal": ("pimm.engines.check.rehearsal",),
    "pimm.engines.trial.runs": ("pimm.engines.check.runs",),
    "pimm.engines.trial.verdict": ("pimm.engines.check.verdict",),
}


class _Forwarder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=any(other.startswith(f"{name}.") for other in MOVED))

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__]:
            names = vars(import_module(home))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})


def moved_names(module: str, **homes: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that still exists, and whose names `homes` have gone to other modules."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(import_module(homes[name]), name)

    return find


def install() -> None:
    """Serve the former paths. Real modules are found first."""
    sys.meta_path.append(_Forwarder())
