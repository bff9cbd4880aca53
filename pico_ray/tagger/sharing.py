"""Putting a tagger where `locate` finds it. Only its own files go: no log, checkpoint or sweep record."""

import re
import shutil
import tempfile
from pathlib import Path

from pico_ray.console import noise_to
from pico_ray.errors import UserError
from pico_ray.runtime.paths import LOG_FILE, TAGGER_FILE
from pico_ray.tagger.locate import HUB_SCHEME, locate, reason
from pico_ray.tagger.manifest import tagger_files


def share_tagger(location: str, destination: str, with_records: bool = False) -> str:
    """Upload a tagger as the newest version at `destination`, and return the name of that very version."""
    place = re.fullmatch(rf"models:/(?P<model>[^/:@]+)|{HUB_SCHEME}(?P<repository>[\w.-]+/[\w.-]+)", destination)
    if not place:
        raise UserError(f"--to must be models:/NAME for MLflow, or {HUB_SCHEME}OWNER/NAME for the Hugging Face Hub.")
    folder = locate(location)
    from pico_ray.ranking.record_memory import RecordMemory
    from pico_ray.tagger.folder import load_tagger

    # A damaged tagger is better found now than by a colleague.
    ranker = load_tagger(folder, "cpu").ranker
    if ranker and isinstance(ranker.memory, RecordMemory) and not with_records:
        raise UserError(
            f"{location} was trained by pico-ray 0.2.0 or earlier, and holds the words and labels of each training "
            "record, which anyone who has it can recover. Train it again, or add --with-records to upload it as it is."
        )
    files = [folder / name for name in (TAGGER_FILE, *tagger_files(folder / TAGGER_FILE, location))]
    return _to_mlflow(files, place["model"]) if place["model"] else _to_hub(files, place["repository"])


def _to_hub(files: list[Path], repository: str) -> str:
    from huggingface_hub import CommitOperationAdd, HfApi, errors

    hub = HfApi()
    try:
        # A repository that exists keeps its own visibility.
        hub.create_repo(repository, private=True, exist_ok=True)
        additions = [CommitOperationAdd(file.name, file) for file in files]
        commit = hub.create_commit(repository, additions, commit_message="Upload a pico-ray tagger")
    except (errors.HTTPError, OSError, ValueError) as error:
        raise UserError(
            f"The Hugging Face Hub did not take {repository}: {reason(error)}. It needs `hf auth login`, "
            "with a token that may write there."
        ) from None
    return f"{HUB_SCHEME}{repository}@{commit.oid}"


def _to_mlflow(files: list[Path], name: str) -> str:
    from pico_ray.runtime.tracking import start_run  # isort: skip  # It sets MLflow's environment.
    from pico_ray.tagger.mlflow_model import log_model

    try:
        with (
            tempfile.TemporaryDirectory() as scratch,
            noise_to(Path(scratch, LOG_FILE)),
            start_run("pico-ray", f"share {name}") as run,
        ):
            (folder := Path(scratch, "tagger")).mkdir()
            for file in files:
                shutil.copyfile(file, folder / file.name)
            return log_model(run, folder, name)
    except UserError:
        raise
    except Exception as error:  # Each artifact store raises its own client's errors.
        raise UserError(f"MLflow did not take the tagger: {reason(error)}.") from None
