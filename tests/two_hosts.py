"""One of two processes on this machine: `python two_hosts.py PORT PROCESS_ID FOLDER`."""

import contextlib
import json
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

from problems import KEY, regression, run_regression  # noqa: E402

import simplicity_jax as sj  # noqa: E402
from simplicity_jax._src.llc.chains import loop  # noqa: E402

assert jax.device_count() == 2 * jax.local_device_count()
options = {"devices": jax.devices(), "checkpoint_dir": sys.argv[3], "sampler": None}
advance = loop.Run.advance


def stop_at_60(run, chains, steps):
    if chains.step == 60:
        raise KeyboardInterrupt
    return advance(run, chains, 20)


with mock.patch.object(loop.Run, "advance", stop_at_60), contextlib.suppress(KeyboardInterrupt):
    run_regression(checkpoint_every=0, **options)
with mock.patch.object(loop.Run, "start", None):
    llc = run_regression(**options)
    assert run_regression(**options).trace.tolist() == llc.trace.tolist()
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
print(json.dumps({"trace": llc.trace.tolist(), "per_path": ed.per_path.tolist()}))
