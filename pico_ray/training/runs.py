"""`pretrain` and `finetune`: read the data, run a job or go on with it, record it in MLflow and save the tagger."""

import contextlib
import functools
import importlib.util
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pico_ray import cluster, placement, preflight
from pico_ray.config import Config, Stage
from pico_ray.console import say, waiting
from pico_ray.corpus.tasks import Pool
from pico_ray.errors import UserError
from pico_ray.hardware import choose_device, keep_freed_memory
from pico_ray.paths import CHECKPOINT_FOLDER, METRICS_FILE
from pico_ray.ranking.fitting import FEWEST_RECORDS
from pico_ray.storage import Storage
from pico_ray.tracking import how_to_open, start_run, tracking_uri
from pico_ray.training import shuffle
from pico_ray.training.checkpoints import Checkpoints
from pico_ray.training.events import Event, Report, activity_after
from pico_ray.training.inputs import Inputs
from pico_ray.training.job import Job, Shuffler
from pico_ray.training.loop import explain_memory, train_here
from pico_ray.training.reporting import reporting
from pico_ray.training.unfinished import HOW_TO_CONTINUE, Interruption, RunFile, digest
from pico_ray.training.validation import Validation

Train = Callable[[Job, Report, Checkpoints], Validation]


def choose_encoder(config: Config, gpu: bool) -> Config:
    chosen = config.with_encoder(gpu)
    say(f"Encoder: {chosen.encoder}" + ("" if config.encoder else f" (the default on a {'GPU' if gpu else 'CPU'})"))
    return chosen


def finetune(config: Config, inputs: Inputs, out: Path, scratch: Path, overwrite: bool = False) -> None:
    command = _Command("finetune", inputs, out, scratch, overwrite)
    if _needs_workers(config):
        with command.workers(config) as (config, train):
            command.run(config, inputs.shuffled, train)
        return
    device = choose_device(config.device, insist=True)
    command.run(choose_encoder(config, device.type == "cuda"), inputs.shuffled, functools.partial(_train_here, device))


def pretrain(
    config: Config, data: list[str], inputs: Inputs, out: Path, scratch: Path, overwrite: bool = False
) -> None:
    command = _Command("pretrain", inputs, out, scratch, overwrite)
    data = [name if "://" in name or name == "-" else str(Path(name).expanduser().absolute()) for name in data]
    with command.workers(config) as (config, train):
        pool = Pool(in_ray=True, size=placement.cpus_for_data())
        corpus = shuffle.Corpus(data, inputs, Storage.for_run(config.storage, out), pool)
        command.run(config, corpus.shuffled, train)


def summary_with_threshold(result: Validation) -> str:
    """Micro-F1 comes first in a summary, and is the only measure that has a threshold."""
    first, comma, rest = result.summary.partition(",")
    return first + f" at threshold {result.threshold:g}" * ("validation_micro_f1" in result.metrics) + comma + rest


def fingerprints(job: Job, inputs: Inputs) -> dict[str, str]:
    """What a run must have in common with the one that it continues, besides its settings."""
    # What learns is in the checkpoint. A pooler is never read, and is random where the encoder came without one.
    frozen = (p for name, p in job.network.encoder.named_parameters() if not p.requires_grad and "pooler." not in name)
    return {
        "training data": job.data.fingerprint,
        "validation data": digest((record.text, record.labels, record.spans) for record in inputs.validation),
        "vocabulary": digest(concept.row() for concept in job.data.vocabulary.concepts),
        "encoder's weights": digest(zlib.crc32(p.detach().contiguous().numpy().data) for p in frozen),
    }


def _needs_workers(config: Config) -> bool:
    """Several workers do, and so does a job on a cluster whose GPUs are on other nodes."""
    if config.workers:
        return config.workers > 1 or cluster.is_given()
    if not cluster.in_job() or config.device == "cpu" or choose_device("auto").type == "cuda":
        return False
    with cluster.connect():
        return placement.uses_gpus(config.device, placement.capacity())


def _train_here(device: torch.device, job: Job, report: Report, checkpoints: Checkpoints) -> Validation:
    keep_freed_memory()
    with explain_memory(job.config), waiting("Encoding label names and texts") as activity:

        def report_and_note(event: Event) -> None:
            report(event)
            activity.change(activity_after(event))

        job.place(device)
        best = train_here(job, report_and_note, checkpoints)
        activity.change("Calibrating the tagger")
        return job.finish(best)


@dataclass(frozen=True)
class _Command:
    stage: Stage
    inputs: Inputs
    out: Path
    scratch: Path
    overwrite: bool

    @property
    def name(self) -> str:
        """In MLflow and in Ray's dashboard."""
        return f"{self.stage} {self.out.name}"

    @contextlib.contextmanager
    def workers(self, config: Config) -> Iterator[tuple[Config, Train]]:
        if not importlib.util.find_spec("deepspeed"):
            raise UserError(
                "Workers need DeepSpeed, which runs on Linux only. finetune without --workers runs anywhere."
            )
        config = config.located()
        with cluster.connect(config.workers):
            from pico_ray.training.group import train_on_workers

            # Once before any node is started, and again with the nodes that have joined.
            self._preflight(config.model_dump(exclude={"encoder"}), config.storage)
            plan = placement.acquire(config, config.workers or 1)
            train = functools.partial(train_on_workers, plan, self.name, self.scratch)
            yield choose_encoder(config, plan.gpus > 0), train

    def run(self, config: Config, shuffled: Shuffler, train: Train) -> None:
        out, storage, interruption = self.out, Storage.for_run(config.storage, self.out), Interruption()
        run_file = self._preflight(config.model_dump(), config.storage)
        with waiting("Loading the encoder and the data"):
            job = Job(config, self.inputs, shuffled)
        run_file.check(data=fingerprints(job, self.inputs))
        say(job.data.summary())
        checkpoints = Checkpoints(storage, config.checkpoint_seconds, interruption.wanted)
        if not run_file.continued:
            checkpoints.clear()
            _copy_from_namesake(run_file, checkpoints)
        # A run of format 1 drew its batches from whole chunks, and must go on so.
        job.striped = self.stage == "pretrain" and run_file.format > 1

        with start_run(config.experiment, self.name, run_file.mlflow_run, out / METRICS_FILE) as run:
            run_file.write(run.id)
            params = config.model_dump(exclude={"threshold"}) | {"data_fingerprint": job.data.fingerprint}
            run.log(params=params, stage=self.stage, out=str(out))
            run.attach_yaml(config.model_dump(), "config.yaml")
            try:
                with interruption.watch(), reporting(job, run, out, checkpoints, interruption) as report:
                    result = train(job, report, checkpoints)
            except KeyboardInterrupt:
                say(f"Stopped. {HOW_TO_CONTINUE}")
                raise
            except Exception:
                # With nothing to continue from, the settings that failed need not stand in the way of better ones.
                with contextlib.suppress(UserError):
                    if not checkpoints.names():
                        run_file.withdraw()
                raise
            job.tagger.save(out)
            final = {f"final_{name}": value for name, value in result.metrics.items()}
            run.log(final, job.stream().real_batches, {"threshold": result.threshold})
            for plot in job.plots(self.scratch):
                run.attach(plot, "plots")
        run_file.remove()
        for folder in (CHECKPOINT_FOLDER, shuffle.FOLDER):
            shutil.rmtree(out / folder, ignore_errors=True)
        if config.ranked and job.data.vocabulary.aspects and not job.tagger.ranker:
            say(f"Under {FEWEST_RECORDS} records were held out, so this tagger has no ranker and gives no evidence.")
        say(f"Saved {out}: validation {summary_with_threshold(result)}.")
        say(how_to_open())

    def _preflight(self, settings: dict[str, Any], storage: str | None) -> RunFile:
        preflight.check_storage(Storage.for_run(storage, self.out))
        run_file = RunFile(self.out, storage, self.overwrite)
        run_file.check({"command": self.stage} | settings)
        if not run_file.continued:
            preflight.check_tracking(tracking_uri())
        return run_file


def _copy_from_namesake(run_file: RunFile, checkpoints: Checkpoints) -> None:
    """Start from the checkpoint of the same run in another folder of the storage, whose owner may still need it."""
    found = [(Checkpoints(folder, None), version) for folder, version in run_file.namesakes()]
    if found := [(theirs, version) for theirs, version in found if theirs.names()]:
        theirs, run_file.format = max(found, key=lambda pair: pair[0].names()[-1])
        checkpoints.copy_from(theirs)
        say(f"Copied the checkpoints of the same run in {theirs.run}. Delete that folder if its --out is gone.")
