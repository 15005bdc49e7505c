#!/bin/bash
# Runs a sweep on the nodes of a Slurm allocation, on a Ray cluster that lasts as long as the job:
#
#   sbatch configs/slurm-sweep.sh configs/nightly.toml [more options of `farm sweep`]
#
# `farm` and `ray` must be on the PATH, on a file system that the nodes share. Give the job more time than the sweep.
# The job's exit status is the sweep's. A job that is pre-empted and queued again carries on with the same sweep.
#SBATCH --job-name=kernelfarm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=4
#SBATCH --time=06:30:00
#SBATCH --requeue
set -euo pipefail
: "${1:?give a sweep file}"

# This script runs on the first node. Jobs that share that node get different ports.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
head=$({ getent ahostsv4 "${nodes[0]}"; hostname -I; } | awk '!found && !/^127\./ { print $1; found = 1 }')
address=$head:$port

# Whoever can reach a cluster can run code on it, so this one has a token of its own.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

steps=()
trap 'kill "${steps[@]}" 2> /dev/null || true; wait' EXIT

# Ray would count all of a node's cores, and not only the job's. It sees only the GPUs that Slurm makes visible.
start_ray() {
    srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
    steps+=($!)
}

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
until (: > "/dev/tcp/$head/$port") 2> /dev/null; do
    kill -0 "${steps[0]}" # if the head has ended, so does the job
    sleep 1
done
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$address"
done

# The other nodes get work as they join.
farm sweep "$@" --address "$address" --wait 5m
