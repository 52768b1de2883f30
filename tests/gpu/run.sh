#!/usr/bin/env bash
# Builds the package and tests it on this machine's GPUs, in stages. `--help` has the options.
set -euo pipefail
cd "$(dirname "$0")/../.."
PYTHONPATH=$PWD/tests${PYTHONPATH:+:$PYTHONPATH} exec "${PYTHON:-python3}" -u -m gpu.visit "$@"
