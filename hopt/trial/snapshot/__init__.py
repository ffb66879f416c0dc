"""Snapshots of a trial's object graph: the objects that differ from a baseline, restored in place by their paths."""
