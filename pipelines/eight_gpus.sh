#!/usr/bin/env bash
# The large-batch recipe on one node: [GPUS=8] pipelines/eight_gpus.sh domainnet DATA_FOLDER RUN_FOLDER [...]
set -euo pipefail
here=$(dirname "$0")
source "$here/benchmark.sh"
use_large_batch "${GPUS:=8}"
exec accelerate launch --config_file "$here/eight_gpus.yaml" --num_processes "$GPUS" \
  --main_process_port "${PORT:-29500}" "${train[@]}" "${options[@]}"
