"""`experiments`: the paper's Tables 2 and 3 and its Figure 3, on any data."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pico_ray.config import CNN_RATES, Settings, build_config, check_names
from pico_ray.console import say
from pico_ray.data.headings import in_terms_of
from pico_ray.errors import UserError
from pico_ray.evaluation.comparison import bootstrap_micro_f1, compare, evaluate, interval
from pico_ray.records import Record
from pico_ray.runtime import cluster, placement
from pico_ray.runtime.files import write_bytes, write_json
from pico_ray.runtime.hashing import checksum, fingerprint
from pico_ray.runtime.output_dir import OutputDir
from pico_ray.runtime.paths import EXPERIMENTS_FILE, RUN_FILE
from pico_ray.runtime.tracking import Run, how_to_open, start_run
from pico_ray.tagger.locate import locate_encoder
from pico_ray.training.calibration import calibrate
from pico_ray.training.inputs import Inputs, records_fingerprint
from pico_ray.training.job import Job
from pico_ray.training.runs import choose_encoder, located
from pico_ray.training.validation import Validation
from pico_ray.tuning.ledger import Ledger
from pico_ray.tuning.migration import adopt_ledger_1, hash_of_data
from pico_ray.tuning.plots import plot_noise
from pico_ray.tuning.trial import Shared
from pico_ray.tuning.trials import Trials, check_nodes, share_work

REFERENCE = "BERT-MeSH"
NOISE_ROWS = {0.0: "LISAAS", 0.3: "Noise-0.3", 1.0: "+Noise", 2.0: "Noise-2"}
_MEASURES = [f"{mean}_{measure}" for mean in ("macro", "micro") for measure in ("precision", "recall", "f1")]

Outcome = dict[str, Any]


def paper_rows(mesh_encoder: str) -> dict[str, Settings]:
    paper = {"head": "paper", "encoder": mesh_encoder, "noise_fraction": 0.0}
    baseline = {"strategy": "none", "noise_fraction": 0.0}
    return {
        "CNN": baseline | {"head": "cnn"} | CNN_RATES,
        "BERT": baseline | {"head": "dense"},
        REFERENCE: baseline | {"head": "dense", "encoder": mesh_encoder},
        **{strategy.upper(): paper | {"strategy": strategy} for strategy in ("li", "lis", "lisa")},
        **{name: paper | {"strategy": "lisaas", "noise_fraction": noise} for noise, name in NOISE_ROWS.items()},
    }


def experiments(
    settings: Settings,
    inputs: Inputs,
    test: list[Record],
    mesh_encoder: str,
    names: list[str],
    seeds: int,
    out: OutputDir,
) -> str:
    """Train each row with each seed, unless that is done already, and return the report."""
    base = located(build_config("finetune", settings | {"head": "paper", "strategy": "li"}))
    mesh_encoder = locate_encoder(mesh_encoder)
    rows = paper_rows(mesh_encoder)
    check_names(names, rows, "row")
    cells = {
        name: [rows[name] | {"seed": base.seed + n} for n in range(seeds)] for name in rows if name in (names or rows)
    }
    run_file = out.resume(base.storage, EXPERIMENTS_FILE)
    adopt_ledger_1(out, run_file, settings, rows, hash_of_data(inputs), hash_of_data(Inputs(test, [], [])))
    data = {
        "training data": records_fingerprint(inputs.records),
        "validation data": records_fingerprint(inputs.validation),
        "test data": records_fingerprint(test),
        "vocabulary": fingerprint(concept.identity() for concept in inputs.concepts),
        "MeSH encoder": fingerprint(map(checksum, sorted(Path(mesh_encoder).glob("*.safetensors")))),
    }
    asked = {"command": "experiments", "--mesh-encoder": mesh_encoder}
    run_file.check(asked | base.model_dump(exclude={"encoder"}), data)
    with cluster.connect(base.workers):
        encoder = choose_encoder(base, placement.uses_gpus(base.device, placement.capacity())).encoder
        run_file.check({"encoder": encoder})
        check_nodes(out.path, run_file)
        ledger = Ledger(out.path, run_file)
        (out.path / RUN_FILE).unlink(missing_ok=True)  # Another command's, which --overwrite has given up.
        done = [result.settings for result in ledger.results]
        pending = [cell for by_seed in zip(*cells.values(), strict=True) for cell in by_seed if cell not in done]
        with start_run(base.experiment, f"experiments {out.path.name}", run_file.mlflow_run) as parent:
            run_file.write(parent.id)
            if pending:
                plan = placement.acquire(base, base.workers, len(pending))
                fixed = settings | {"head": "paper", "encoder": encoder}
                for name in dict.fromkeys(cell.get("encoder", encoder) for cell in pending):
                    share_work(fixed | {"encoder": name}, inputs, [cell["strategy"] for cell in pending])
                shared = Shared(fixed, inputs, ledger, plan, functools.partial(_test, test))
                Trials(shared, parent, out.scratch).run_each(pending)
            return _conclude(ledger, cells, len(test), parent, out.path)


def _conclude(ledger: Ledger, cells: dict[str, list[Settings]], test_records: int, parent: Run, out: Path) -> str:
    if failed := [result for result in ledger.results if result.state == "failed"]:
        raise UserError(f"{len(failed)} trial(s) failed, and the same command tries them again: {failed[0].error}")
    outcomes = {name: [_outcome(ledger, cell) for cell in by_seed] for name, by_seed in cells.items()}
    report = _report(outcomes, test_records)
    write_bytes(out / "report.md", report.encode())
    parent.attach(out / "report.md")
    if _draw_noise(outcomes, out / "noise.png"):
        parent.attach(out / "noise.png")
    say(f"Saved {out / 'report.md'}. {how_to_open()}")
    return report


def _outcome(ledger: Ledger, cell: Settings) -> Outcome:
    number = next(result.number for result in ledger.results if result.settings == cell)
    return dict(json.loads((ledger.folder_of(number) / "test.json").read_bytes()))


def _draw_noise(outcomes: dict[str, list[Outcome]], path: Path) -> bool:
    """Returns whether there are noise fractions to compare."""
    by_noise = {noise: outcomes[name] for noise, name in NOISE_ROWS.items() if name in outcomes}
    if len(by_noise) < 2:
        return False
    scores = {
        title: {noise: [run[measure]["mean"] for run in runs] for noise, runs in by_noise.items()}
        for title, measure in (("micro-F1", "micro_f1"), ("macro-F1", "macro_f1"))
    }
    plot_noise(scores).savefig(path, dpi=110)
    return True


def _test(test: list[Record], job: Job, best: Validation, folder: Path) -> Validation:
    result = calibrate(job, best).result
    test = in_terms_of(job.tagger.vocabulary.concepts, test)
    tags = job.tagger.tag(record.text for record in test)
    samples = bootstrap_micro_f1(compare(test, tags), len(test)).mean(1)
    results = evaluate(test, tags, job.tagger.vocabulary.concepts)
    write_json(folder / "test.json", results | {"labels": [], "bootstrap": samples.tolist()})
    return result


def _report(outcomes: dict[str, list[Outcome]], test_records: int) -> str:
    def cell(runs: list[Outcome], measure: str, aspect: str) -> str:
        values = [run[measure][aspect] for run in runs]
        return f"{np.mean(values):.3f}" + (f" ± {np.std(values, ddof=1):.3f}" if len(values) > 1 else "")

    def gain(runs: list[Outcome]) -> str:
        if REFERENCE not in outcomes or runs is outcomes[REFERENCE]:
            return ""
        pair = (runs, outcomes[REFERENCE])
        low, high = interval(np.subtract(*(np.mean([run["bootstrap"] for run in side], 0) for side in pair)))
        difference = np.subtract(*(np.mean([run["micro_f1"]["mean"] for run in side]) for side in pair))
        return f"{difference:+.3f} [{low:+.3f}, {high:+.3f}]"

    runs = next(iter(outcomes.values()))
    aspects = [aspect for aspect in runs[0]["micro_f1"] if aspect != "mean"]
    means = ("micro_f1", "macro_f1", "paper_macro_f1")
    by_aspect = [[a, name, *(cell(runs, m, a) for m in _MEASURES)] for a in aspects for name, runs in outcomes.items()]
    overall = [[name, *(cell(runs, m, "mean") for m in means), gain(runs)] for name, runs in outcomes.items()]
    return (
        f"Mean ± standard deviation over {len(runs)} seed(s), on {test_records:,} test records. Intervals are 95%,\n"
        "from a paired bootstrap over those records.\n\n"
        f"## Table 2: by aspect\n\n{_table(['aspect', 'model', *_MEASURES], by_aspect)}\n"
        f"## Table 3: mean over aspects\n\n{_table(['model', *means, f'micro_f1 less {REFERENCE}'], overall)}"
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))
