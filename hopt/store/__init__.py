"""The study directory, which is a study's only state: settings, event log, code snapshots and trial files."""
