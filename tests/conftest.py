import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from jax._src import compiler

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data():
    """The folder of public files that docs/testing.md describes."""
    if not (folder := os.environ.get("TRACTAX_DATA")):
        pytest.skip("TRACTAX_DATA does not name a folder of public model files")
    return Path(folder)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    yield
    jax.clear_caches()


@pytest.fixture
def unoptimised():
    """For tests that compile hundreds of small programs, which this does in half the time."""
    quick = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
    if jax.__version_info__ < (0, 11):
        quick["xla_cpu_use_fusion_emitters"] = False
    usual = compiler.get_compile_options

    def options(*arguments, env_options_overrides=None, **keywords):
        overrides = {**quick, **(env_options_overrides or {})}
        return usual(*arguments, env_options_overrides=overrides, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", options)
        yield


@pytest.fixture(params=["exponents", "plain floats"])
def tier(request, monkeypatch):
    """Small models run with exponents, unless told that plain floats are worth compiling."""
    if request.param == "plain floats":
        monkeypatch.setattr("tractax.circuits.tiers.WORTH_COMPILING", 0)
    jax.clear_caches()
