"""Compiling models in pytest. Every run of pytest loads this, so it imports the rest only when a fixture is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from opsetc.pytest_plugin.cache import Cache
    from opsetc.runtime.module import Module


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opsetc")
    group.addoption(
        "--opsetc-target",
        action="append",
        metavar="TARGET",
        help="Run the tests that use opsetc_compile or opsetc_target on this target. Repeatable. Default: host.",
    )
    group.addoption("--opsetc-system", metavar="SYSTEM", help="Build for this system, such as windows or musl.")
    parser.addini("opsetc_targets", "The targets to test on, unless --opsetc-target is given.", "args")
    parser.addini("opsetc_cache_dir", "Where compiled libraries are kept. Default: in pytest's cache.")
    parser.addini("opsetc_cache_megabytes", "The size of that cache; 0 turns it off. Default: 1024.", default="1024")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "opsetc_target(*targets): run this test on these targets, whatever the options")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "opsetc_target" not in metafunc.fixturenames:
        return
    marker, config = metafunc.definition.get_closest_marker("opsetc_target"), metafunc.config
    if marker and not (marker.args and all(isinstance(target, str) for target in marker.args)):
        pytest.fail(f"{metafunc.definition.nodeid}: the marker opsetc_target takes names of targets", pytrace=False)
    if targets := marker.args if marker else config.getoption("opsetc_target") or config.getini("opsetc_targets"):
        metafunc.parametrize("opsetc_target", list(dict.fromkeys(targets)), indirect=True)


@pytest.fixture
def opsetc_target(request: pytest.FixtureRequest) -> str:
    """The name of the target that this test runs on."""
    return getattr(request, "param", "host")


@pytest.fixture(scope="session")
def opsetc_cache(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Cache:
    """The cache behind `opsetc_compile`, for fixtures of a wider scope."""
    from opsetc.pytest_plugin.cache import Cache

    if chosen := pytestconfig.getini("opsetc_cache_dir"):
        folder = pytestconfig.rootpath / chosen
    elif hasattr(pytestconfig, "cache"):
        folder = pytestconfig.cache.mkdir("opsetc")
    else:  # with `-p no:cacheprovider`, nothing should outlast the run
        folder = tmp_path_factory.mktemp("opsetc")
    return Cache(folder, float(pytestconfig.getini("opsetc_cache_megabytes")))


@pytest.fixture
def opsetc_compile(opsetc_cache: Cache, opsetc_target: str, pytestconfig: pytest.Config) -> Callable[..., Module]:
    """`opsetc.compile` for this test's target, through a cache. Each call gives a module with fresh state."""

    def compile(model: Any, target: str = opsetc_target, *arguments: Any, **options: Any) -> Module:
        if system := pytestconfig.getoption("opsetc_system"):
            options.setdefault("system", system)
        return opsetc_cache.compile(model, target, *arguments, **options)

    return compile
