"""One of two processes on this machine: `python two_hosts.py PORT PROCESS_ID FOLDER`."""

import json
import signal
import sys
from unittest import mock

import jax

address = f"127.0.0.1:{sys.argv[1]}"
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(
    coordinator_address=address,
    coordinator_bind_address=address,
    num_processes=2,
    process_id=int(sys.argv[2]),
    cluster_detection_method="deactivate",
    initialization_timeout=120,
)

import pytest  # noqa: E402
from problems import KEY, regression, run_regression, squared_error, watching_chains  # noqa: E402

import simplicity_jax as sj  # noqa: E402
from simplicity_jax._src.core.backend import memory_for  # noqa: E402


def loss_fn(w, batch):
    """Each host rounds in its own way, as two kinds of chip would."""
    return squared_error(w, batch) * (1 + 2**-22 * jax.process_index())


def signal_one_host(progress):
    if progress.clock.step == 40 and jax.process_index() == 1:
        signal.raise_signal(signal.SIGINT)


assert jax.device_count() == 2 * jax.local_device_count()
options = {"devices": jax.devices(), "checkpoint_dir": sys.argv[3], "sampler": None}
with watching_chains(signal_one_host), pytest.raises(KeyboardInterrupt):
    run_regression(loss_fn=loss_fn, **options)
with mock.patch("simplicity_jax._src.llc.estimate.choose", None):
    llc = run_regression(loss_fn=loss_fn, **options)
    assert run_regression(loss_fn=loss_fn, **options).trace.tolist() == llc.trace.tolist()
x = regression()[1][0]
ed = sj.effective_degree(
    KEY,
    lambda w, x: jax.numpy.tanh(x * w),
    2.0,
    x,
    num_paths=5,
    batch_size=333,
    devices=jax.devices(),
)
found = {"trace": llc.trace.tolist(), "per_path": ed.per_path.tolist()}
print(json.dumps(found | {"memory": memory_for(jax.devices())}))
