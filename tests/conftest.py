import gc
import os

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
# The suite's time is nearly all compilation, of programs that then run on tiny inputs.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000)  # Tracing makes millions of small objects.
if jax.__version_info__ < (0, 11):  # its older code generator takes half the time
    os.environ["XLA_FLAGS"] = (
        f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"
    )


def pytest_configure(config):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Workers inherit it; their idle threads would spin.
    jax.config.update("jax_compilation_cache_dir", str(config.rootpath / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture
def x64_off():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one whenever JAX lowers a program."""
    events = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
