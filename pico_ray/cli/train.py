"""The training commands."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pico_ray.cli.options import FILES, OutFolder, Overwrite, Vocabulary, reads_files, with_options, writing
from pico_ray.runtime.paths import EXPERIMENTS_FILE, TAGGER_FILE, output_path

if TYPE_CHECKING:
    from pico_ray.config import Config, Settings
    from pico_ray.formats.readers.options import ReadOptions
    from pico_ray.training.inputs import Inputs

Train = Annotated[list[str], Option(metavar="PATH...", help=f"Labelled records. {FILES}")]


@dataclass(frozen=True)
class Training:
    """The options of every training command."""

    validation: Annotated[
        list[str] | None, Option(metavar="PATH...", help="Records to validate on, instead of a share of the data.")
    ] = None
    vocabulary: Vocabulary = None
    encoder: Annotated[
        str | None, Option(metavar="NAME_OR_DIR", help="A Hugging Face encoder, or a tagger's folder.")
    ] = None
    config_file: Annotated[
        Path | None, Option("--config", metavar="FILE.yaml", help="Settings, which the options override.")
    ] = None
    workers: Annotated[int | None, Option(metavar="N", help="DeepSpeed workers, or trials at a time.")] = None
    epochs: Annotated[int | None, Option(metavar="N", help="Passes over the data.")] = None
    seed: Annotated[int | None, Option(metavar="N", help="Seed of the split and of all else that is random.")] = None
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. May be repeated.")
    ] = None
    overwrite: Overwrite = False

    def from_file(self) -> Settings:
        from pico_ray.config import read_yaml

        return read_yaml(self.config_file) if self.config_file else {}

    def from_options(self) -> Settings:
        from pico_ray.config import gather_settings

        return gather_settings(
            self.assignments, encoder=self.encoder, workers=self.workers, epochs=self.epochs, seed=self.seed
        )

    def settings(self) -> Settings:
        return self.from_file() | self.from_options()

    def inputs(self, train: list[str], config: Config, reading: ReadOptions, out: str) -> Inputs:
        from pico_ray.runtime.resume import begun_at_format_1
        from pico_ray.training.inputs import read_inputs

        # An unfinished run of format 1 has outputs for its MeSH headings as the files spell them.
        reading = replace(reading, reconcile_labels=self.overwrite or not begun_at_format_1(output_path(out)))
        return read_inputs(train, self.validation, self.vocabulary, config, reading)


@reads_files("train")
@with_options("options", Training)
def pretrain(
    data: Annotated[list[str], Option(metavar="PATH...", help=f"A prepared corpus, or {FILES}")],
    out: OutFolder,
    *,
    options: Training,
    reading: ReadOptions,
) -> None:
    """Train an encoder on a MeSH-tagged corpus, with Ray and DeepSpeed. The same command resumes."""
    from pico_ray.config import build_config
    from pico_ray.formats.readers import find_sources

    config = build_config("pretrain", options.settings())
    find_sources(data)  # A missing file is refused before --out is made.
    inputs = options.inputs([], config, reading, out)
    with writing(out, TAGGER_FILE, options.overwrite, *data, config.encoder, resumes=True) as folder:
        from pico_ray.training import runs

        runs.pretrain(config, data, inputs, folder)


@reads_files("train")
@with_options("options", Training)
def finetune(train: Train, out: OutFolder, *, options: Training, reading: ReadOptions) -> None:
    """Train a tagger on labelled trials. The same command resumes."""
    from pico_ray.config import build_config

    config = build_config("finetune", options.settings())
    inputs = options.inputs(train, config, reading, out)
    with writing(out, TAGGER_FILE, options.overwrite, *train, config.encoder, resumes=True) as folder:
        from pico_ray.training import runs

        runs.finetune(config, inputs, folder)


@reads_files("train")
@with_options("options", Training)
def sweep(
    train: Train,
    space: Annotated[str, Option(metavar="FILE", help="A search space: a YAML file, or quick, paper or full.")],
    out: OutFolder,
    trials: Annotated[int | None, Option(min=1, help="Budget in trials, instead of the space's.")] = None,
    minutes: Annotated[float | None, Option(min=0.001, help="Start no trial after this long.")] = None,
    *,
    options: Training,
    reading: ReadOptions,
) -> None:
    """Search settings with Ray Tune and keep the best tagger. The same command resumes."""
    from pico_ray.tuning.space import load_space

    loaded = load_space(space, options.from_file(), options.from_options())
    if trials or minutes:
        loaded.trials, loaded.minutes = trials, minutes
    inputs = options.inputs(train, loaded.base, reading, out)
    with writing(out, TAGGER_FILE, options.overwrite, *train, loaded.base.encoder, resumes=True) as folder:
        from pico_ray.tuning import sweep as tuning

        tuning.sweep(loaded, inputs, folder)


@reads_files("train")
@with_options("options", Training)
def experiments(
    train: Train,
    test: Annotated[str, Option(metavar="PATH", help="Records to report on. They decide nothing.")],
    mesh_encoder: Annotated[
        str, Option(metavar="DIR", help="The --out of pretrain, for BERT-MeSH and the rows below it.")
    ],
    out: OutFolder,
    seeds: Annotated[int, Option(min=1, help="Runs per row.")] = 3,
    rows: Annotated[str, Option(metavar="A,B", help="Only these rows, such as BERT-MeSH,LI,+Noise.")] = "",
    *,
    options: Training,
    reading: ReadOptions,
) -> None:
    """Run the paper's Tables 2 and 3 and its Figure 3. The same command resumes."""
    from pico_ray.config import build_config
    from pico_ray.training.inputs import read_labelled

    settings = options.settings()
    base = build_config("finetune", settings | {"head": "paper", "strategy": "li"})
    inputs = options.inputs(train, base, reading, out)
    gold = read_labelled([test], inputs.reading)
    names = [name.strip() for name in rows.split(",") if name.strip()]
    with writing(out, EXPERIMENTS_FILE, options.overwrite, *train) as folder:
        from pico_ray.tuning import experiments as paper

        report = paper.experiments(settings, inputs, gold, mesh_encoder, names, seeds, folder)
    print(report)
