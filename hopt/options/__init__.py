"""The options that users set, their validation, and their conversion into a study's settings."""
