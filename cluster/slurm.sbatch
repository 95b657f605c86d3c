#!/bin/bash
# Trains under Slurm, with no Ray. From the folder that holds Headrace's .venv:
#
#   sbatch cluster/slurm.sbatch data.path=s3://lake/photos model=resnet50 loader.batch_size=2048
#
# Set the lines marked EDIT. The data and run.dir must be on S3 or a file system that the nodes share.
#SBATCH --job-name=headrace
#SBATCH --nodes=2             # EDIT
#SBATCH --gpus-per-node=8     # EDIT
#SBATCH --cpus-per-task=96    # EDIT: all of a node's, since its ranks and their workers share them
#SBATCH --ntasks-per-node=1
#SBATCH --mem=0
#SBATCH --requeue
set -euo pipefail

source "${HEADRACE_VENV:-.venv}/bin/activate"
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# A job keeps its id when it is requeued, so it finds its run folder again and resumes.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" --max-restarts=3 \
  --rdzv-backend=c10d --rdzv-endpoint="$head:$((20000 + SLURM_JOB_ID % 10000))" --rdzv-id="$SLURM_JOB_ID" \
  -m headrace train engine=local "run.dir=runs/slurm-$SLURM_JOB_ID" "$@"
