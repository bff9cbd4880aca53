import pytest
from ray.tune.search import Searcher

from pico_ray.config import build_config
from pico_ray.errors import UserError
from pico_ray.runtime.output_dir import OutputDir
from pico_ray.tuning.ledger import Ledger
from pico_ray.tuning.search import Search
from pico_ray.tuning.space import load_space

GRID = """search: grid
space:
  noise_fraction: {grid: [0.3, 1]}
  strategy: {choice: [none, li]}
  threshold: {grid: [0.5, 0.2]}"""


@pytest.fixture
def load(tmp_path):
    def run(text, **settings):
        (tmp_path / "space.yaml").write_text(text)
        return load_space(str(tmp_path / "space.yaml"), {}, settings)

    return run


@pytest.fixture
def proposals(tmp_path):
    """The settings that a search proposes, after any that have finished."""

    def run(space, finished=(), defaults=None):
        ledger = Ledger(tmp_path, OutputDir(tmp_path).resume())
        for settings in finished:
            ledger.close(ledger.open(settings))
        search, found = Search(space, ledger, defaults), []
        while len(found) < 30 and (proposal := search.suggest(str(len(found)))) != Searcher.FINISHED:
            search.on_trial_complete(str(len(found)), {"score": len(found) % 7 / 10})
            found.append(proposal["trial"]["settings"])
        return found

    return run


@pytest.mark.parametrize("name", ["quick", "paper", "full"])
def test_shipped_spaces_search_the_papers_four_settings(proposals, name):
    space = load_space(name, {}, {})
    assert {"dropout", "threshold", "noise_fraction", "strategy"} <= space.space.keys()
    assert space.trials >= 8
    for settings in proposals(space):
        config = build_config("finetune", space.config | settings)
        assert config.strategy != "none" or config.noise_fraction == 0


def test_a_grid_repeats_no_training_for_a_threshold_or_for_idle_noise(load, proposals):
    space = load(GRID)
    assert space.thresholds == [0.2, 0.5]
    assert sorted((s["strategy"], s["noise_fraction"]) for s in proposals(space)) == [
        ("li", 0.3),
        ("li", 1),
        ("none", 0),
    ]


def test_a_resumed_search_proposes_only_the_rest(load, proposals):
    first, second, third = proposals(load(GRID))
    assert proposals(load(GRID), [second]) in ([first, third], [third, first])


def test_a_search_keeps_its_budget_repeats_nothing_and_lets_grid_values_take_turns(load, proposals):
    text = "trials: 8\nspace: {seed: {grid: [1, 2]}, epochs: {choice: [1, 2, 3, 4, 5]}}"
    found = proposals(load(text))
    assert [settings["seed"] for settings in found] == [1, 2] * 4
    rest = proposals(load(text), found[:3])
    assert len(rest) == 5 and len({tuple(sorted(settings.items())) for settings in found[:3] + rest}) == 8


def test_the_defaults_compete_once_even_from_outside_the_space(load, proposals):
    space = load("trials: 4\nspace: {dropout: {choice: [0.8, 0.9]}, strategy: {grid: [li, lis]}}")
    assert build_config("finetune", space.defaults) == build_config("finetune", {})
    first, *others = proposals(space, defaults=space.defaults)
    assert first == space.defaults and len(others) == 3 and all(settings["dropout"] > 0.7 for settings in others)
    rest = proposals(space, [first, others[0]], space.defaults)
    assert len(rest) == 2 and first not in rest and others[0] not in rest


def test_a_repeated_proposal_teaches_optuna_nothing_and_the_search_goes_on(load, tmp_path):
    space = load("trials: 16\nspace: {epochs: {choice: [1, 2, 3, 4]}, seed: {choice: [1, 2, 3, 4]}}")
    search, told = Search(space, Ledger(tmp_path, OutputDir(tmp_path).resume())), []
    for number in map(str, range(16)):
        settings = search.suggest(number)["trial"]["settings"]
        told.append(0.5 + settings["epochs"] / 10 + settings["seed"] / 100)
        search.on_trial_complete(number, {"score": told[-1]})
    heard = [trial.value for trial in search._ot_study.trials]
    assert len(heard) > len(set(told)) == 16
    assert [value for value in heard if value is not None] == told


def test_conditions_ranges_and_fixed_settings(load, proposals):
    text = """space:
      trainable_layers: {choice: [0, all]}
      learning_rate: {loguniform: [1e-5, 1e-3], when: {trainable_layers: [all]}}
      epochs: {uniform: [2, 9]}
      dropout: {uniform: [0, 0.5]}"""
    found = proposals(load(text, dropout=0.2))
    assert {("learning_rate" in s, s["trainable_layers"]) for s in found} == {(False, 0), (True, "all")}
    assert all(
        type(s["epochs"]) is int and 1e-5 <= s.get("learning_rate", 1e-4) <= 1e-3 and "dropout" not in s for s in found
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("space: {dropuot: {choice: [0]}}", "did you mean 'dropout'"),
        ("space: {dropout: {uniform: [0, 1.5]}}", "less than 1"),
        ("space: {dropout: {uniform: [0.5, 0.1]}}", "lower bound"),
        ("space: {dropout: {choice: []}}", "at least 1"),
        ("space: {dropout: [0.1, 0.2]}", "expected one of"),
        ("space: {learning_rate: {loguniform: [0, 1]}}", "greater than 0"),
        ("space: {strategy: {choice: [li, lisas]}}", "lisas"),
        ("space: {workers: {choice: [1, 2]}}", "as a whole"),
        ("space: {noise_fraction: {choice: [1]}}", "needs a strategy"),
        ("space: {seed: {choice: [1], when: {epochs: [2]}}, epochs: {choice: [2]}}", "settled before"),
        ("search: grid\nspace: {dropout: {uniform: [0, 0.5]}}", "list of values"),
        ("trails: 3", "did you mean 'trials'"),
        ("space: {\n  a: ]", "line 2"),
    ],
)
def test_a_bad_space_is_refused(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)
