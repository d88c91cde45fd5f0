"""From a matrix of mixers and tasks to runs in MLflow."""
