"""Decisions about trials, as pure functions of the study's state. No module uses Slurm, files or the clock."""
