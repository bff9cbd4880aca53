"""A tagger as an MLflow model. MLflow stores this file and runs it at load, so nothing is pickled."""

import importlib.metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlflow
from mlflow.models import ModelSignature, set_model
from mlflow.pyfunc import PythonModel
from mlflow.types.schema import AnyType, ColSpec, Schema

import pico_ray

if TYPE_CHECKING:
    from pico_ray.runtime.tracking import Run

_NEEDED_TO_TAG = (
    "tokenizers",
    "safetensors",
    "regex",
    "torch",
    "transformers",
    "numpy",
    "scipy",
    "pydantic",
    "PyYAML",
    "PyStemmer",
    "rich",
    "filelock",
)


class TaggerModel(PythonModel):
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        self.tagger = pico_ray.load(context.artifacts["tagger"])

    # MLflow reads annotations here as a second signature, and warns that they do not fit.
    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        return self.tagger.tag(model_input.iloc[:, 0].tolist())


def log_model(run: Run, folder: Path, registered_name: str | None = None) -> str:
    """Log the tagger in `folder`, with this package's code, and return the model's URI, in the registry if named."""
    mlflow.set_tracking_uri(run.client.tracking_uri)
    mlflow.set_experiment(experiment_id=run.experiment_id)
    versions = [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in _NEEDED_TO_TAG]
    with mlflow.start_run(run.id):
        info = mlflow.pyfunc.log_model(
            name="model",
            python_model=__file__,
            artifacts={"tagger": str(folder)},
            code_paths=[str(Path(pico_ray.__file__).parent)],
            registered_model_name=registered_name,
            pip_requirements=versions,
            signature=ModelSignature(
                Schema([ColSpec("string")]),
                Schema([ColSpec(AnyType(), "concepts"), ColSpec(AnyType(), "spans")]),
            ),
        )
    run.log(model_uri=info.model_uri)
    return f"models:/{registered_name}/{info.registered_model_version}" if registered_name else str(info.model_uri)


set_model(TaggerModel())
