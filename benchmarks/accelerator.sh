#!/usr/bin/env bash
# The tests, the speed table and the large DLN classes on an accelerator, within ten minutes.
# Usage: benchmarks/accelerator.sh [OUT]. A part that runs out of time is reported and cut off;
# finished teachers are kept in OUT, so a second run goes further.
set -u
cd "$(dirname "$0")/.."
out=${1:-out/accelerator}
mkdir -p "$out"
export XLA_PYTHON_CLIENT_PREALLOCATE=false
failed=0

part() {
  local name=$1 seconds=$2
  shift 2
  timeout --kill-after=2 "$seconds" python -m "$@" 2>&1 | tee "$out/$name.txt"
  local status=${PIPESTATUS[0]}
  if [ "$status" != 0 ]; then
    echo "$name ended with status $status (124: out of time)"
    failed=1
  fi
}

part tests 150 pytest -q -n 8 --ignore-glob='tests/test_studies*'
part speed 190 benchmarks.speed --repeats 1 --rows '3k, 32, 256 chains' '100M, 500' '1M, 500'
part precision 60 benchmarks.llc_scale --parts precision
part dln 180 simplicity_jax dln --class 1M 10M 100M --teachers 1 --steps 4000 --seed 1 \
  --json "$out/dln.json" --plot "$out/dln.png"
exit $failed
