"""Reads and modifies an existing study: its status, its exports and the user's operations on it."""
