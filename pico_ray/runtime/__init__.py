"""Where commands run and write: the machine, the Ray cluster, storage, output folders and MLflow."""
