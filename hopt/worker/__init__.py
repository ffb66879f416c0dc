"""The worker, a job's batch process. It imports neither torch nor the user's code, so no trial can block it."""
