"""Running work in other processes: on local GPUs, as Slurm jobs, or sharded over ranks."""
