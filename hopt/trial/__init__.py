"""The API for training functions: the attempt's context, reporting and checkpointing."""
