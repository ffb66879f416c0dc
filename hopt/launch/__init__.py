"""Creates a study from an optimize call or a study file, and submits the study's workers."""
