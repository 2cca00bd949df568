"""These tests run beside the real Pointcept. $POINTCEPT_ROOT names its clone, whose dependencies must import."""

import os
import sys
from importlib import import_module
from pathlib import Path

import pytest

import pimm


@pytest.fixture(scope="package", autouse=True)
def pointcept():
    root = os.environ.get("POINTCEPT_ROOT")
    if not root:
        pytest.skip("set POINTCEPT_ROOT to a clone of Pointcept")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root)
        for registry in (pimm.MODELS, pimm.LOSSES, pimm.DATASETS, pimm.TRANSFORMS, pimm.HOOKS, pimm.TESTERS):
            patch.setattr(registry, "_adopted", [])
        import_module("pimm.compat.pointcept")
        # spconv's backward asks for the CUDA stream even on the CPU, where it does not use it.
        patch.setattr("spconv.pytorch.ops.get_current_stream", lambda: 0)
        yield Path(root)
        del sys.modules["pimm.compat.pointcept"]
