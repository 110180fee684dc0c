import atexit
import gc
import os
import shutil
import signal
import tempfile

import jax
import matplotlib
import numpy as np
import pytest

# Before any test touches a device. An accelerator, where present, stays the default backend.
jax.config.update("jax_num_cpu_devices", 8)
# The tests' programs are tiny, so compiling them takes longer than running them.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_include_full_tracebacks_in_locations", False)
FLAGS = ["--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):  # its older code generator takes half the time, and is then gone
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *FLAGS])
matplotlib.use("Agg")
# A job that a shell starts in the background ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Workers and subprocesses inherit the folder, so each small program is compiled once for them all.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="simplicity-jax-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _spare_the_collector():
    """JAX's caches grow to millions of objects, which every full collection would walk again."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def optimised():
    """For a test whose programs take longer to run than to compile."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    """Images whose colour gives away their class, and sentences whose first word does."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    (folder / "cifar-10-batches-bin").mkdir()
    colours = 120 * np.array(list(np.ndindex(3, 3, 3)))[[0, 2, 4, 6, 8, 18, 20, 22, 24, 26]]
    for name, count in (("data_batch_1", 256), ("test_batch", 64)):
        labels = np.arange(count) % 10
        planes = rng.integers(0, 16, (count, 3, 1024)) + colours[labels][..., None]
        records = np.column_stack([labels, planes.reshape(count, -1)]).astype(np.uint8)
        records.tofile(folder / "cifar-10-batches-bin" / f"{name}.bin")
    (folder / "cola").mkdir()
    lines = [f"x\t{i % 2}\t\t{('bad', 'good')[i % 2]}{' word' * (i % 3)}\n" for i in range(100)]
    for name in ("in_domain_train", "in_domain_dev", "out_of_domain_dev"):
        (folder / "cola" / f"{name}.tsv").write_text("".join(lines))
    return folder
