"""Study-independent utilities: files, signals, host resources and value validation."""
