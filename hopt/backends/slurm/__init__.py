"""The Slurm backend: sbatch script rendering, command execution and output parsing."""
