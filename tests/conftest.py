import gc
import os
import random
import re
import sys

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test runs in its own folder, with its own cache and Python path, the same seeds and one torch thread."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # Loading a config adds its folder.
    monkeypatch.setenv("PIMM_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path.parent / "state"))
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module", autouse=True)
def isolated_module_path():
    """Module-scoped fixtures load configs too, before `isolated` has copied the path."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", sys.path.copy())
        yield


def pytest_collection_finish():
    """The libraries' objects live to the end, so no later garbage collection need walk them."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def late_imports_frozen():
    """The same for the libraries that a file's tests have imported."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def s3_server():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    from tests.storage import running_s3

    with running_s3() as proxy:
        yield proxy


@pytest.fixture
def proxy(s3_server, monkeypatch):
    """The proxy through which this test's S3 clients go, without faults so far."""
    from tests.storage import client_settings

    for name, value in client_settings(s3_server.server_port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    s3_server.reset()
    yield s3_server
    s3_server.reset()


@pytest.fixture
def bucket(proxy):
    """The URL of a new, empty bucket."""
    from tests.storage import new_bucket

    return new_bucket(proxy)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test of a feature that pimm refuses on this torch is skipped, with that reason."""
    try:
        return (yield)
    except Exception as error:
        if refusal := re.search(r"[^:\n]* needs torch [\d.]+ or later", str(error)):
            pytest.skip(refusal[0].strip())
        raise
