#!/bin/bash
# usage: sbatch training.sbatch [PROGRAM [ARGUMENT...]]
#SBATCH --job-name=training
#SBATCH --nodes=3
#SBATCH --ntasks=3
#SBATCH --time=10
set -euo pipefail

# Beyond one node the tasks need a shared secret. This one lasts for the job, and srun hands it to them.
COTERIE_SECRET=$(head -c 32 /dev/urandom | base64)
export COTERIE_SECRET

# The others regroup when a task dies, so Slurm must leave them running.
srun --label --kill-on-bad-exit=0 "${@:-./training}"
