#!/bin/bash
# One task a node, with a Redis on the first. All arguments go to `lockstep train`:
#
#   sbatch --nodes=4 tools/cluster/train.sbatch --gin_file=gin/imitation.gin --run_dir=/shared/run
#
#SBATCH --job-name=lockstep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

port=${REDIS_PORT:-$((19000 + SLURM_JOB_ID % 1000))}
password=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
export REDIS_URL="redis://:$password@$SLURMD_NODENAME:$port"

# Slurm may signal every process of the job. This script and Redis must last until the save is done.
# The warning before the time limit reaches only the tasks. A signal here is scancel, or a
# pre-emption that Slurm requeues by itself.
signalled=
trap signalled=1 TERM
env --block-signal=TERM,INT redis-server - <<EOF &
port $port
bind ${REDIS_BIND:-0.0.0.0}
requirepass $password
save ""
loglevel warning
EOF
redis=$!
trap 'kill -KILL $redis; wait $redis 2>/dev/null' EXIT

# The tasks end each other, so srun must not kill the rest when one exits.
srun --distribution=block --kill-on-bad-exit=0 --wait=0 \
  --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" lockstep train "$@"
status=$?

if [ $status -eq 75 ] && [ -z "$signalled" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
