import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """From a family's name to the folder of its tiny pipeline, which is written once."""
    from tests.tasks.diffusion import pipelines

    root = tmp_path_factory.mktemp("pipelines")
    return lambda family: str(root / family) if (root / family).exists() else pipelines.save(family, root / family)
