#!/bin/bash
# Trains on a Slurm allocation; near the time limit it checkpoints and requeues itself. With the environment active:
#
#   sbatch --nodes 4 --gpus-per-node 8 --cpus-per-task 64 --time 4:00:00 launch/job.sbatch --config RECIPE ...
#
# ENGINE chooses the launch settings: multi_node (DDP, the default), zero1, zero2, zero3, or a file of your own.
# PROCESSES_PER_NODE defaults to the node's GPUs. The run folder must be on a file system that all nodes share.
#
#SBATCH --job-name=conceptshift
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -euo pipefail

settings=${ENGINE:-multi_node}
[[ -f $settings ]] || settings=$(conceptshift launch-files)/$settings.yaml
per_node=${PROCESSES_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}

# A node's name need not be a host name, so ask Slurm for its address.
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
head_address=$(scontrol show node "$head_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')

# Launchers give a process only seconds after a signal, so the request to stop goes through a file.
# The trainer removes it once its checkpoint is safe.
export CONCEPTSHIFT_STOP_FILE=$PWD/.conceptshift-stop-$SLURM_JOB_ID
rm -f "$CONCEPTSHIFT_STOP_FILE"
asked_to_stop=false
trap 'asked_to_stop=true; touch "$CONCEPTSHIFT_STOP_FILE"' USR1
trap 'rm -f "$CONCEPTSHIFT_STOP_FILE"' EXIT

# The single quotes let each node fill in its own rank, and pass the user's arguments on untouched.
srun --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"} \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' accelerate \
    --config_file "$settings" \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --num_processes $((SLURM_JOB_NUM_NODES * per_node)) \
    --main_process_ip "$head_address" \
    --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    -m trainer.main "$@" &
job=$!

# A trapped signal interrupts `wait`, so wait until the step has really ended.
while kill -0 "$job" 2>/dev/null; do wait "$job" || true; done
wait "$job"

if $asked_to_stop && [[ ! -e $CONCEPTSHIFT_STOP_FILE ]]; then
    echo "Checkpoint written; requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
