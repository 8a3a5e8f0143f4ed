#!/usr/bin/env bash
# One job on 2 hosts of 8 GPUs. Arguments go to colo:
#   sbatch examples/slurm.sbatch model=hf model.name=FOLDER data.path=FILE train.steps=10000
# To continue a job that ran out of time, submit it again with RUN_DIR set to its folder.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300
set -euo pipefail

# On a file system that all hosts share. A requeued job keeps its id, so it resumes from its last checkpoint.
run_dir=${RUN_DIR:-$PWD/outputs/slurm-$SLURM_JOB_ID}
first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
gpus=$SLURM_GPUS_ON_NODE

export OMP_NUM_THREADS=$((SLURM_CPUS_PER_TASK / gpus))
# SIGTERM comes 300 s before the limit. By default torchrun would give the ranks only 30 s of that to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240
# Lets a host that is started again rejoin the others.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$gpus" --max-restarts=3 \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR2 \
    --rdzv-backend=c10d --rdzv-endpoint="$first_host:29400" --rdzv-id="$SLURM_JOB_ID" \
    --no-python colo-train mesh="${SLURM_JOB_NUM_NODES}x$gpus" precision=bf16 hydra.run.dir="$run_dir" "$@"
