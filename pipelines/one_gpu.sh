#!/usr/bin/env bash
# The published recipe on one GPU: pipelines/one_gpu.sh visda DATA_FOLDER RUN_FOLDER [--method mcc+leco ...]
set -euo pipefail
here=$(dirname "$0")
source "$here/benchmark.sh"
exec accelerate launch --config_file "$here/one_gpu.yaml" "${train[@]}" "${options[@]}"
