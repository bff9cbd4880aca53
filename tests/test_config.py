from pathlib import Path

import pytest

from pico_ray.cli.train import Training
from pico_ray.config import CPU_ENCODER, GPU_ENCODER, Config, build_config, read_yaml
from pico_ray.errors import UserError
from pico_ray.training.runs import choose_encoder

ROOT = Path(__file__).parents[1]


def test_settings_layer_as_defaults_then_file_then_command_line(tmp_path):
    (tmp_path / "c.yaml").write_text("dropout: 0.2\nepochs: 7\nseed: 1\nlearning_rate: 1e-5\nthreshold: 0.4\n")
    assignments = ["epochs=9", "trainable_layers=2", "threshold=null"]
    settings = Training(config_file=tmp_path / "c.yaml", assignments=assignments, seed=5).settings()
    config = build_config("pretrain", settings)
    assert (config.dropout, config.epochs, config.seed, config.learning_rate) == (0.2, 9, 5, 1e-5)
    assert (config.trainable_layers, config.threshold, config.validation_fraction) == (2, None, 0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dropuot": 0.1}, "did you mean 'dropout'"),
        ({"dropout": 1}, "dropout is 1, but should be less than 1"),
        ({"trainable_layers": "most"}, "integer.* or should be 'all'"),
        ({"noise_fraction": 1}, "needs a strategy"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(UserError, match=message):
        build_config("finetune", settings)


def test_the_default_encoder_follows_the_hardware():
    assert [choose_encoder(Config(), gpu).encoder for gpu in (False, True)] == [CPU_ENCODER, GPU_ENCODER]


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_configs_are_valid(path):
    purpose, stage = path.stem.split("_")
    assert build_config(stage, read_yaml(path)).head == ("paper" if purpose == "paper" else "label")


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    assert [key for key in Config.model_fields if f"| `{key}` |" not in page] == []
