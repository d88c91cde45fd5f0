import os

import pytest
import torch
from hypothesis import settings

from mixmatrix.registry.catalog import MIXERS, TASKS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory, worker_id):
    """Keep the tests away from the user's cache and tracking server. The workers of one run share a cache."""
    own = tmp_path_factory.getbasetemp()
    os.environ["MIXMATRIX_CACHE"] = str((own if worker_id == "master" else own.parent) / "shared-cache")
    os.environ["MIXMATRIX_WORK"] = str(tmp_path_factory.mktemp("work"))
    os.environ.pop("MLFLOW_TRACKING_URI", None)


@pytest.fixture(autouse=True)
def forget_plugins():
    before = {catalog: dict(catalog.loaded) for catalog in (MIXERS, TASKS)}
    yield
    for catalog, loaded in before.items():
        catalog.loaded = {name: plugin for name, plugin in catalog.loaded.items() if plugin.built_in} | loaded
