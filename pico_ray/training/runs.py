"""`pretrain` and `finetune`: read the data, run a job or go on with it, record it in MLflow and save the tagger."""

import contextlib
import functools
import importlib.util
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from pico_ray.config import CPU_ENCODER, GPU_ENCODER, Config, Settings, Stage
from pico_ray.console import say, waiting
from pico_ray.data.tasks import Pool
from pico_ray.errors import UserError
from pico_ray.runtime import cluster, placement, preflight
from pico_ray.runtime.hardware import choose_device, keep_freed_memory
from pico_ray.runtime.interruption import Interruption
from pico_ray.runtime.output_dir import OutputDir
from pico_ray.runtime.paths import CHECKPOINT_FOLDER, METRICS_FILE
from pico_ray.runtime.resume import HOW_TO_CONTINUE, RunFile
from pico_ray.runtime.tracking import how_to_open, start_run, tracking_uri
from pico_ray.tagger.locate import locate_encoder
from pico_ray.training import shuffle
from pico_ray.training.calibration import Calibration, calibrate
from pico_ray.training.checkpoints import Checkpoints
from pico_ray.training.events import Event, Report, activity_after
from pico_ray.training.inputs import Inputs
from pico_ray.training.job import Job, Shuffler
from pico_ray.training.loop import explain_memory, train_here
from pico_ray.training.ranker_fitting import FEWEST_RECORDS
from pico_ray.training.reporting import reporting

Train = Callable[[Job, Report, Checkpoints], Calibration]


def located(config: Config) -> Config:
    """With an encoder that any process can find, if it names one."""
    return config.model_copy(update={"encoder": locate_encoder(config.encoder)}) if config.encoder else config


def choose_encoder(config: Config, gpu: bool) -> Config:
    """With the default encoder, if it names none."""
    encoder = locate_encoder(config.encoder or (GPU_ENCODER if gpu else CPU_ENCODER))
    say(f"Encoder: {encoder}" + ("" if config.encoder else f" (the default on a {'GPU' if gpu else 'CPU'})"))
    return config.model_copy(update={"encoder": encoder})


def finetune(config: Config, inputs: Inputs, out: OutputDir) -> None:
    command = _Command("finetune", inputs, out, out.resume(config.storage))
    if _needs_workers(config):
        with command.workers(config) as (config, train):
            command.run(config, inputs.shuffled, train)
        return
    device = choose_device(config.device, insist=True)
    command.run(choose_encoder(config, device.type == "cuda"), inputs.shuffled, functools.partial(_train_here, device))


def pretrain(config: Config, data: list[str], inputs: Inputs, out: OutputDir) -> None:
    command = _Command("pretrain", inputs, out, out.resume(config.storage))
    data = [name if "://" in name or name == "-" else str(Path(name).expanduser().absolute()) for name in data]
    with command.workers(config) as (config, train):
        pool = Pool(in_ray=True, size=placement.cpus_for_data())
        command.run(config, shuffle.Corpus(data, inputs, command.run_file.storage, pool).shuffled, train)


def _needs_workers(config: Config) -> bool:
    """Several workers do, and so does a job on a cluster whose GPUs are on other nodes."""
    if config.workers:
        return config.workers > 1 or cluster.is_given()
    if not cluster.in_job() or config.device == "cpu" or choose_device("auto").type == "cuda":
        return False
    with cluster.connect():
        return placement.uses_gpus(config.device, placement.capacity())


def _train_here(device: torch.device, job: Job, report: Report, checkpoints: Checkpoints) -> Calibration:
    keep_freed_memory()
    with explain_memory(job.config), waiting("Encoding label names and texts") as activity:

        def report_and_note(event: Event) -> None:
            report(event)
            activity.change(activity_after(event))

        job.place(device)
        best = train_here(job, report_and_note, checkpoints)
        activity.change("Calibrating the tagger")
        return calibrate(job, best)


@dataclass(frozen=True)
class _Command:
    stage: Stage
    inputs: Inputs
    out: OutputDir
    run_file: RunFile

    @property
    def name(self) -> str:
        """In MLflow and in Ray's dashboard."""
        return f"{self.stage} {self.out.path.name}"

    @contextlib.contextmanager
    def workers(self, config: Config) -> Iterator[tuple[Config, Train]]:
        if not importlib.util.find_spec("deepspeed"):
            raise UserError(
                "Workers need DeepSpeed, which runs on Linux only. finetune without --workers runs anywhere."
            )
        config = located(config)
        with cluster.connect(config.workers):
            from pico_ray.training.ray_train.group import train_on_workers

            # Once before any node is started, and again with the nodes that have joined.
            self._preflight(config.model_dump(exclude={"encoder"}))
            plan = placement.acquire(config, config.workers or 1)
            train = functools.partial(train_on_workers, plan, self.name, self.out.scratch)
            yield choose_encoder(config, plan.gpus > 0), train

    def run(self, config: Config, shuffled: Shuffler, train: Train) -> None:
        out, run_file, interruption = self.out.path, self.run_file, Interruption()
        self._preflight(config.model_dump())
        with waiting("Loading the encoder and the data"):
            job = Job(config, self.inputs, shuffled)
        run_file.check(data=job.fingerprints(self.inputs))
        say(job.data.summary())
        checkpoints = Checkpoints(run_file.storage, config.checkpoint_seconds, interruption.wanted)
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
                    calibration = train(job, report, checkpoints)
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
            result = calibration.result
            final = {f"final_{name}": value for name, value in result.metrics.items()}
            run.log(final, job.stream().real_batches, {"threshold": result.threshold})
            for plot in calibration.draw(job.tagger, self.out.scratch):
                run.attach(plot, "plots")
        run_file.remove()
        for folder in (CHECKPOINT_FOLDER, shuffle.FOLDER):
            shutil.rmtree(out / folder, ignore_errors=True)
        if config.ranked and job.data.vocabulary.aspects and not job.tagger.ranker:
            say(f"Under {FEWEST_RECORDS} records were held out, so this tagger has no ranker and gives no evidence.")
        say(f"Saved {out}: validation {result.summary_with_threshold}.")
        say(how_to_open())

    def _preflight(self, settings: Settings) -> None:
        preflight.check_storage(self.run_file.storage)
        self.run_file.check({"command": self.stage} | settings)
        if not self.run_file.continued:
            preflight.check_tracking(tracking_uri())


def _copy_from_namesake(run_file: RunFile, checkpoints: Checkpoints) -> None:
    """Start from the checkpoint of the same run in another folder of the storage, whose owner may still need it."""
    found = [(Checkpoints(folder, None), version) for folder, version in run_file.namesakes()]
    if found := [(theirs, version) for theirs, version in found if theirs.names()]:
        theirs, run_file.format = max(found, key=lambda pair: pair[0].names()[-1])
        checkpoints.copy_from(theirs)
        say(f"Copied the checkpoints of the same run in {theirs.run}. Delete that folder if its --out is gone.")
