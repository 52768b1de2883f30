#!/usr/bin/env bash
# Runs the first checks, the NCCL schedules and the conformance suite on this machine's GPUs.
#
#   tests/gpu/run.sh [--simulate] [pytest options]
#
# It downloads nothing: $PYTHON must have JAX with CUDA, scikit-build-core, nanobind, tqdm, pytest
# and cloudpickle. With one GPU the processes share it, and tests that need more are skipped.
# --simulate takes the same steps on the simulated driver. Without a GPU the status is 77.
set -euo pipefail
cd "$(dirname "$0")/../.."

python=${PYTHON:-python3}
limit=${LIMIT_SECONDS:-450}
site=$PWD/build/gpu/site

if [[ ${1:-} == --simulate ]]; then
  shift
  transport=nccl
  echo "Running on the simulated driver. This shows nothing about a real GPU."
else
  transport=cuda
  if ! gpus=$(nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null) ||
    [[ -z $gpus ]]; then
    echo "There is no GPU on this machine (nvidia-smi lists none), so no test was run." >&2
    exit 77
  fi
  echo "$gpus"
  JAX_PLATFORMS=cuda XLA_PYTHON_CLIENT_PREALLOCATE=false "$python" -c \
    'import jax; print("jax", jax.__version__, jax.devices())'
fi

rm -rf "$site"
"$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$site" \
  --config-settings=build-dir=build/gpu/cmake .

# The harness gives its workers the GPUs; pytest itself must not take their memory.
export JAX_PLATFORMS=cpu PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
# By default, a process that compiles a matrix product waits for the others to compile it too.
export XLA_FLAGS="--xla_gpu_shard_autotuning=false ${XLA_FLAGS:-}"

# An interrupt makes pytest stop its workers and report the tests that it has run.
exec timeout --verbose --signal=INT --kill-after=15 $((limit > SECONDS ? limit - SECONDS : 1)) \
  "$python" -m pytest --transport=$transport --durations=5 \
  tests/gpu tests/test_nccl_schedules.py tests/conformance "$@"
