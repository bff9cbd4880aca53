"""`experiments`: the paper's Tables 2 and 3 and its Figure 3, on any data."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pico_ray import cluster, placement
from pico_ray.config import CNN_RATES, build_config, check_names
from pico_ray.console import say
from pico_ray.errors import UserError
from pico_ray.headings import in_terms_of
from pico_ray.paths import write_json
from pico_ray.records import Record
from pico_ray.tagging.evaluation import bootstrap_micro_f1, compare, evaluate, interval
from pico_ray.tracking import how_to_open
from pico_ray.training.inputs import Inputs
from pico_ray.training.job import Job
from pico_ray.training.runs import choose_encoder
from pico_ray.training.validation import Validation
from pico_ray.tuning.ledger import Ledger, Settings
from pico_ray.tuning.plots import plot_noise
from pico_ray.tuning.sweep import share_work
from pico_ray.tuning.trials import Trials, check_nodes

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
    out: Path,
    scratch: Path,
    overwrite: bool,
) -> str:
    """Train each row with each seed, unless that is done already, and return the report."""
    base = build_config("finetune", settings | {"head": "paper", "strategy": "li"}).located()
    rows = paper_rows(str(base.model_copy(update={"encoder": mesh_encoder}).with_encoder(gpu=False).encoder))
    check_names(names, rows, "row")
    cells = {
        name: [rows[name] | {"seed": base.seed + n} for n in range(seeds)] for name in rows if name in (names or rows)
    }
    ledger = Ledger(out, settings, overwrite, rows, inputs.fingerprint(), Inputs(test, [], []).fingerprint())
    done = [result.settings for result in ledger.results]
    pending = [cell for by_seed in zip(*cells.values(), strict=True) for cell in by_seed if cell not in done]
    with ledger.parent_run(base.experiment, f"experiments {out.name}") as parent:
        if pending:
            with cluster.connect(base.workers):
                plan = placement.acquire(base, base.workers, len(pending))
                check_nodes(ledger, base.storage)
                fixed = settings | {"head": "paper", "encoder": choose_encoder(base, plan.gpus > 0).encoder}
                for encoder in dict.fromkeys(cell.get("encoder", fixed["encoder"]) for cell in pending):
                    share_work(fixed | {"encoder": encoder}, inputs, [cell["strategy"] for cell in pending])
                trials = Trials(ledger, parent, fixed, functools.partial(next, iter(pending), None))
                trials.run(
                    inputs,
                    None,
                    functools.partial(_test, test),
                    plan,
                    scratch,
                    False,
                    len(done) + len(pending),
                )
        if failed := [result for result in ledger.results if result.state == "failed"]:
            raise UserError(f"{len(failed)} trial(s) failed, and the same command tries them again: {failed[0].error}")

        def outcome(cell: Settings) -> Outcome:
            folder = next(ledger.folder_of(result) for result in ledger.results if result.settings == cell)
            return dict(json.loads((folder / "test.json").read_bytes()))

        outcomes = {name: [outcome(cell) for cell in by_seed] for name, by_seed in cells.items()}
        report = _report(outcomes, len(test))
        (out / "report.md").write_text(report, encoding="utf-8")
        parent.attach(out / "report.md")
        if len(shown := {noise: outcomes[name] for noise, name in NOISE_ROWS.items() if name in outcomes}) > 1:
            measures = {"micro-F1": "micro_f1", "macro-F1": "macro_f1"}
            figure = plot_noise(
                {t: {n: [o[m]["mean"] for o in runs] for n, runs in shown.items()} for t, m in measures.items()}
            )
            figure.savefig(out / "noise.png", dpi=110)
            parent.attach(out / "noise.png")
    say(f"Saved {out / 'report.md'}. {how_to_open()}")
    return report


def _test(test: list[Record], job: Job, best: Validation, folder: Path) -> None:
    job.finish(best)
    test = in_terms_of(job.tagger.vocabulary.concepts, test)
    tags = job.tagger.tag(record.text for record in test)
    samples = bootstrap_micro_f1(compare(test, tags), len(test)).mean(1)
    results = evaluate(test, tags, job.tagger.vocabulary.concepts)
    write_json(folder / "test.json", results | {"labels": [], "bootstrap": samples.tolist()})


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
