#!/bin/bash
# Run a study on Slurm:  sbatch run.sbatch study.toml [more options of `ooc run`]
# This job is the driver. It submits the workers of the study's [cluster] table, and cancels them when it ends.
# `ooc` must be on PATH. After a time-out or a failure, submit the same command again: it goes on from there.
#SBATCH --job-name=ooc
#SBATCH --cpus-per-task=2
#SBATCH --mem=32G
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@60
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=ooc-%j.log

umask 077
exec ooc run "$@"
