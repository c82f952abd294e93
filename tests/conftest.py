import os

import pytest
from hypothesis import HealthCheck, Phase, settings

import opsetc
from opsetc.pytest_plugin.cache import Cache

# The peers phone home otherwise.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("CI", "true")
# The workers fill the cores, and BLAS's threads would then spin while they wait for one another.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "sample: a few cases on another target, left out when a target is asked for")


def pytest_collection_modifyitems(config, items):
    if config.getoption("opsetc_target"):
        items[:] = [item for item in items if not item.get_closest_marker("sample")]


@pytest.fixture(autouse=True)
def default_target(opsetc_target, monkeypatch):
    """Makes --opsetc-target the default of `opsetc.compile`, and so of `support.check` and the oracles."""
    if opsetc_target != "host":
        compile = opsetc.compile
        monkeypatch.setattr(
            opsetc, "compile", lambda model, target=opsetc_target, *rest, **more: compile(model, target, *rest, **more)
        )


@pytest.fixture(scope="session")
def opsetc_cache(opsetc_cache, pytestconfig):
    """Guard pages change the compiler in memory, which the cache's keys cannot see."""
    is_guarded = pytestconfig.pluginmanager.has_plugin("support.guard_pages")
    return Cache(opsetc_cache.folder, megabytes=0) if is_guarded else opsetc_cache
