"""The life cycle of a study's jobs, shared by the launcher, the workers and the command line."""
