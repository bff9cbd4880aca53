"""Search spaces: reading and checking them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from pico_ray.config import Config, Settings, build_config, check_names, read_yaml
from pico_ray.errors import UserError

DEFAULT_TRIALS = 20
_PACKAGE = Path(__file__).parents[1]
_KINDS = ("choice", "grid", "uniform", "loguniform")
_WHOLE_SWEEP = ("workers", "gpus_per_worker", "device", "experiment", "storage", "restarts", "wait_minutes")


class Dimension(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    choice: list[Any] | None = Field(None, min_length=1)
    grid: list[Any] | None = Field(None, min_length=1)
    uniform: tuple[float, float] | None = None
    loguniform: tuple[PositiveFloat, PositiveFloat] | None = None
    when: dict[str, list[Any]] = {}

    @model_validator(mode="after")
    def _check(self) -> Dimension:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError(f"give exactly one of {', '.join(_KINDS)}")
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise ValueError("the lower bound must come first")
        return self

    @property
    def values(self) -> list[Any]:
        return self.choice or self.grid or []

    @property
    def bounds(self) -> tuple[float, float] | None:
        return self.uniform or self.loguniform


class Space(BaseModel):
    model_config = ConfigDict(extra="forbid")

    search: Literal["optuna", "grid"] = "optuna"
    trials: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    prune: bool = True
    config: Settings = {}
    space: dict[str, Dimension] = Field(min_length=1)

    @property
    def base(self) -> Config:
        """The fixed settings, with a strategy that allows noise."""
        return build_config("finetune", {"strategy": "li"} | self.config)

    @property
    def budget(self) -> int | None:
        """In trials. A grid or a time limit ends by itself."""
        return self.trials or (None if self.minutes or self.search == "grid" else DEFAULT_TRIALS)

    @property
    def searched(self) -> dict[str, Dimension]:
        """All but the threshold, which needs no training of its own."""
        return {key: dimension for key, dimension in self.space.items() if key != "threshold"}

    @property
    def thresholds(self) -> list[float] | None:
        if not (dimension := self.space.get("threshold")):
            return None
        if dimension.bounds:
            low, high = dimension.bounds
            return [round(low + (high - low) * step / 40, 6) for step in range(41)]
        return sorted({float(value) for value in dimension.values})

    @property
    def defaults(self) -> Settings:
        """The settings of a trial that leaves every searched key as `finetune` would."""
        values = self.base.model_dump() | {"strategy": self.config.get("strategy", "none")}
        return {key: value for key, value in self.settle(lambda key, _: values[key]).items() if value is not None}

    def settle(self, pick: Callable[[str, Dimension], Any]) -> Settings:
        """One trial's settings, given `pick(key, dimension)`. It is not asked for a key whose condition fails."""
        settings: Settings = {}
        defaults = {key: field.default for key, field in Config.model_fields.items()} | self.config
        # The strategy comes first, since the noise depends on it.
        for key, dimension in sorted(self.searched.items(), key=lambda item: item[0] != "strategy"):
            known = defaults | settings
            wanted = all(known[other] in values for other, values in dimension.when.items())
            if wanted and (key != "noise_fraction" or known["strategy"] != "none"):
                settings[key] = pick(key, dimension)
        return settings | ({"noise_fraction": 0.0} if (defaults | settings)["strategy"] == "none" else {})


def load_space(name: str, from_file: Settings, settings: Settings) -> Space:
    """Read a file or a shipped space, and try out its values. The command line's `settings` are not searched."""
    # An installed package holds the spaces, and a checkout has them beside it.
    shipped = {path.stem: path for folder in (_PACKAGE.parent, _PACKAGE) for path in folder.glob("tune_spaces/*.yaml")}
    path = Path(name) if Path(name).is_file() else shipped.get(name.removeprefix("tune_spaces/").removesuffix(".yaml"))
    if not path:
        raise UserError(f"{name} is neither a file nor one of the spaces {', '.join(sorted(shipped))}.")
    content = read_yaml(path)
    try:
        check_names(content, Space.model_fields, "section")
        space = Space.model_validate(content)
        space.config |= from_file | settings
        space.space = {key: dimension for key, dimension in space.space.items() if key not in settings}
        if settings.get("strategy") == "none":
            space.space.pop("noise_fraction", None)
        _check(space)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if first["type"] in ("model_type", "extra_forbidden"):
            reason = f"expected one of {', '.join(_KINDS)}, as in {{choice: [0.1, 0.2]}}"
        raise UserError(f"{path}: {'.'.join(map(str, first['loc']))}: {reason}.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return space


def _check(space: Space) -> None:
    build_config("finetune", space.config | ({"strategy": "li"} if "strategy" in space.space else {}))
    if (
        "noise_fraction" in space.space
        and "strategy" not in space.space
        and space.config.get("strategy", "none") == "none"
    ):
        raise UserError("Searching noise_fraction needs a strategy other than none, which has no artificial instances.")
    check_names(space.space, Config.model_fields, "setting")
    for place, (key, dimension) in enumerate(space.space.items()):
        check_names(dimension.when, Config.model_fields, "setting")
        if key in _WHOLE_SWEEP:
            raise UserError(f"{key} applies to the sweep as a whole, so it cannot be searched.")
        if later := dimension.when.keys() & {*list(space.space)[place:], "threshold"} - {"strategy"}:
            raise UserError(f"{key} depends on {later.pop()}, which must be settled before it.")
        if dimension.when and key in ("strategy", "threshold"):
            raise UserError(f"{key} cannot have a condition.")
        if dimension.bounds and space.search == "grid" and key != "threshold":
            raise UserError(f"A grid search needs a list of values for {key}, not a range.")
        # YAML reads 1e-4 as a string, so the values are replaced with what the config makes of them.
        for name, values in ((key, dimension.values or list(dimension.bounds or ())), *dimension.when.items()):
            values[:] = [
                getattr(build_config("finetune", space.config | {"strategy": "li", name: value}), name)
                for value in values
            ]
        if key == "threshold" and None in dimension.values:
            raise UserError("Each threshold must be a number.")
