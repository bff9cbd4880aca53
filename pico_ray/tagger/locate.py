"""From a MODEL_DIR to a local folder. A tagger on the Hugging Face Hub or in MLflow is downloaded once."""

import os
import re
import tempfile
from pathlib import Path

import yaml

from pico_ray.console import say, waiting
from pico_ray.errors import UserError
from pico_ray.runtime.hashing import fingerprint
from pico_ray.runtime.output_dir import OutputDir
from pico_ray.runtime.paths import TAGGER_FILE, cache_folder
from pico_ray.tagger.manifest import read_tagger_manifest, tagger_files

HUB_SCHEME = "hf://"
MLFLOW_SCHEMES = ("models:/", "runs:/")
_HUB_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)


def locate(location: str | os.PathLike[str]) -> Path:
    """The folder of a tagger that is given by a path, a Hub id or an MLflow URI. A path that exists wins."""
    name = os.fspath(location)
    if os.path.exists(path := os.path.expanduser(name)):
        return Path(path).resolve()
    if isinstance(location, str):
        if name.startswith(MLFLOW_SCHEMES):
            return _from_mlflow(name.rstrip("/"))
        hub = _HUB_ID.fullmatch(name.removeprefix(HUB_SCHEME))
        # Beside a folder `runs`, `runs/pcio` is a slip of the finger, and none of the Hub's business.
        if hub and (name.startswith(HUB_SCHEME) or not os.path.exists(hub["owner"])):
            return _from_hub(hub["repository"], hub["revision"])
    if "://" in name:
        raise UserError("A tagger is a local folder, a Hub id (owner/name) or an MLflow URI (models:/ or runs:/).")
    raise UserError(f"{name} does not exist.")


def locate_encoder(name: str) -> str:
    """A name that a process in another working folder can use. A shared tagger becomes its folder."""
    if name.startswith((HUB_SCHEME, *MLFLOW_SCHEMES)):
        return str(locate(name))
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def reason(error: Exception) -> str:
    """The first line of a library's message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def _from_hub(repository: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    absent = f"{repository} does not exist as a folder"
    try:
        with waiting(f"Asking the Hugging Face Hub for {repository}"):
            manifest = Path(hf_hub_download(repository, TAGGER_FILE, revision=revision))
            # The cache names the folder after the commit, so a tagger that is replaced meanwhile is not mixed in.
            for file in tagger_files(manifest, repository):
                hf_hub_download(repository, file, revision=manifest.parent.name)
    except errors.RepositoryNotFoundError:
        raise UserError(f"{absent} or on the Hugging Face Hub. For a private one, run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{repository} on the Hugging Face Hub has no revision {revision}.") from None
    except errors.RemoteEntryNotFoundError:
        raise UserError(f"{repository} on the Hugging Face Hub is not a tagger, or lacks one of its files.") from None
    except errors.LocalEntryNotFoundError:
        raise UserError(f"{absent}, and the Hugging Face Hub cannot be reached.") from None
    except (errors.HTTPError, OSError, ValueError) as error:
        raise UserError(f"{absent}, and the Hugging Face Hub did not send it: {reason(error)}.") from None
    say(f"Tagger: {repository} from the Hugging Face Hub, commit {manifest.parent.name[:8]}")
    return manifest.parent


def _from_mlflow(uri: str) -> Path:
    from pico_ray.runtime.tracking import tracking_uri

    store = tracking_uri()
    if store.startswith("sqlite:///") and not Path(store.removeprefix("sqlite:///").partition("?")[0]).exists():
        raise UserError("There is no MLflow store here; set MLFLOW_TRACKING_URI to the one that holds the tagger.")
    import mlflow

    mlflow.set_tracking_uri(store)
    try:
        # A name or alias can move to another model. The description is particular to one, and so names the copy.
        description = mlflow.artifacts.load_text(f"{uri}/MLmodel")
        folder = cache_folder() / "taggers" / fingerprint([description.encode()], 32)
        try:
            read_tagger_manifest(folder)
        except UserError:
            _copy_from_mlflow(uri, description, folder)
    except UserError:
        raise
    except Exception as error:  # Each artifact store raises its own client's errors.
        raise UserError(f"MLflow cannot give the model: {reason(error)}.") from None
    return folder


def _copy_from_mlflow(uri: str, description: str, folder: Path) -> None:
    """Take the tagger's files alone, and leave the model's `code/` where it is."""
    from mlflow.artifacts import download_artifacts, load_text

    artifact = yaml.safe_load(description)["flavors"].get("python_function", {}).get("artifacts", {}).get("tagger")
    if not artifact:
        raise UserError("That MLflow model is not a tagger.")
    for damaged in folder.glob("[!.]*"):
        damaged.unlink()
    with OutputDir(folder).commit(TAGGER_FILE) as staging, tempfile.TemporaryDirectory(dir=staging) as scratch:

        def download(name: str) -> None:
            os.replace(download_artifacts(f"{uri}/{artifact['path']}/{name}", dst_path=scratch), staging / name)

        download(TAGGER_FILE)
        for file in tagger_files(staging / TAGGER_FILE, "the MLflow model"):
            download(file)
        if load_text(f"{uri}/MLmodel") != description:
            raise UserError("The MLflow name moved to another model during the download; try again.")
