#!/usr/bin/env bash
# The large-batch recipe under Slurm. From the checkout: sbatch [--nodes N] pipelines/slurm.sbatch visda DATA RUN [...]
#SBATCH --job-name=fastuda
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail
here=$SLURM_SUBMIT_DIR/pipelines
source "$here/benchmark.sh"
processes=$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))
use_large_batch $processes
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Two minutes before the time limit, have the processes save, and queue again. Slurm itself requeues a pre-empted job.
out_of_time=0
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file "$here/eight_gpus.yaml" --num_machines "$SLURM_JOB_NUM_NODES" --num_processes $processes \
  --main_process_ip "$first_node" --main_process_port "${PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
  "${train[@]}" "${options[@]}" &
status=0
wait $! || status=$?
if ((out_of_time)); then
  wait
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
