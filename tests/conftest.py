import gc
import os
from contextlib import contextmanager
from pathlib import Path

import hypothesis
import jax
import matplotlib
import pytest

matplotlib.use("Agg")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _share_compilations(tmp_path_factory):
    """Many tests compile the same programs. Workers share them, for this run only."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="session")
def _collect_seldom():
    """Tracing makes many objects, and each full collection would walk all the libraries' too."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def data():
    """The folder of public tables, which is not part of the repository."""
    if "BAYESBANDIT_DATA" not in os.environ:
        pytest.skip("BAYESBANDIT_DATA is not set")
    return Path(os.environ["BAYESBANDIT_DATA"])


@pytest.fixture(autouse=True, scope="module")
def _release_compilations():
    """Compiled programs hold memory mappings, of which Linux allows 65,530 a process."""
    yield
    jax.clear_caches()


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def figures():
    import matplotlib.pyplot as plt

    yield
    plt.close("all")


@pytest.fixture
def compilations():
    """A context manager that lists the compilations made inside it."""

    @contextmanager
    def counting():
        seen = []

        def listener(event, duration, **details):
            if event == "/jax/core/compile/backend_compile_duration":
                seen.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listener)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listener)

    return counting
