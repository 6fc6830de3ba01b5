#!/usr/bin/env bash
# One task for each GPU or for each node, from an environment in which `sparseloco` is installed:
#
#   sbatch --nodes=8 --ntasks-per-node=8 --gpus-per-node=8 scripts/launch_slurm.sh \
#       llama-512m --data.path /shared/tokens --out /shared/run
#
# Five minutes before the time limit the tasks get SIGTERM and save. Submit again to resume.
#SBATCH --job-name=sparseloco
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -euo pipefail

exec srun --kill-on-bad-exit=1 sparseloco train "$@"
