import pytest

from pico_ray.config import build_config
from pico_ray.errors import UserError
from pico_ray.tuning.space import Search, load_space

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


def proposals(search, most=30):
    found = []
    while len(found) < most and (settings := search.ask()) is not None:
        search.tell(settings, len(found) % 7 / 10)
        found.append(settings)
    return found


@pytest.mark.parametrize("name", ["quick", "paper", "full"])
def test_shipped_spaces_search_the_papers_four_settings(name):
    space = load_space(name, {}, {})
    assert {"dropout", "threshold", "noise_fraction", "strategy"} <= space.space.keys()
    assert space.trials >= 8
    for settings in proposals(Search(space, 0)):
        config = build_config("finetune", space.config | settings)
        assert config.strategy != "none" or config.noise_fraction == 0


def test_a_grid_repeats_no_training_for_a_threshold_or_for_idle_noise(load):
    space = load(GRID)
    assert space.thresholds == [0.2, 0.5]
    assert sorted((s["strategy"], s["noise_fraction"]) for s in proposals(Search(space, 0))) == [
        ("li", 0.3),
        ("li", 1),
        ("none", 0),
    ]


def test_a_resumed_search_proposes_only_the_rest(load):
    everything, resumed = proposals(Search(load(GRID), 0)), Search(load(GRID), 0)
    resumed.tell(everything[1], 0.5)
    assert sorted(map(str, proposals(resumed))) == sorted(map(str, everything[::2]))


def test_conditions_ranges_and_fixed_settings(load):
    text = """space:
      trainable_layers: {choice: [0, all]}
      learning_rate: {loguniform: [1e-5, 1e-3], when: {trainable_layers: [all]}}
      epochs: {uniform: [2, 9]}
      dropout: {uniform: [0, 0.5]}"""
    found = proposals(Search(load(text, dropout=0.2), 0))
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
