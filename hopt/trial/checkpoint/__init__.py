"""Saves and restores a trial: checkpoint scheduling, checkpoint content and checkpoint files."""
