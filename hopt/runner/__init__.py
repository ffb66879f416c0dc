"""The processes of a job step: one runner for each rank, and the attempts that each runner forks."""
