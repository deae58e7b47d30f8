"""A study's configuration, validated before any computation. docs/study.md describes every key."""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tlloc.core.errors import InputError, check_choice, find_nearest_names
from tlloc.core.files import PathLike
from tlloc.localization.statistics import STATISTICS
from tlloc.units.sites import SITES
lazy from tlloc.stimuli.benchmarks import CATALOG

Percent = Annotated[float, Field(gt=0, le=100)]
Count = Annotated[int, Field(ge=1)]
Name = Annotated[str, Field(min_length=1)]
Dtype = Literal["float32", "bfloat16", "float16", "float64"]


def _to_lowercase(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _make_choice_validator(kind: str, choices: Collection[str]) -> AfterValidator:
    def validate(name: str) -> str:
        check_choice(kind, name, choices)
        return name

    return AfterValidator(validate)


def _expand_names(entries: object) -> object:
    """Normalize `entries` to a list of tables, expanding a bare name to `{"name": name}`."""
    entry_list = [entries] if isinstance(entries, str | Path) else entries
    if not isinstance(entry_list, list | tuple):
        return entries
    return [{"name": str(entry)} if isinstance(entry, str | Path) else entry for entry in entry_list]


class _ConfigTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                nearest = " or ".join(map(repr, find_nearest_names(str(key), cls.model_fields)))
                suggestion = f"Did you mean {nearest}? " if nearest else ""
                raise ValueError(f"unknown key {key!r}. {suggestion}The keys here are: {', '.join(cls.model_fields)}")
        return data


class ModelEntry(_ConfigTable):
    name: Name
    label: Name | None = None
    revision: Name | None = None
    dtype: Dtype | None = None
    pooling: Name | None = None
    n_devices: Count = 1
    benchmarks: list[Name] | None = None
    checkpoints: list[Name] = []

    @property
    def display_name(self) -> str:
        return self.label or Path(self.name).name + (f"@{self.revision}" if self.revision else "")


class BenchmarkEntry(_ConfigTable):
    name: Name
    label: Name | None = None
    options: dict[str, Any] = {}
    phenomena: list[Name] | None = None
    language: Name | None = None
    max_pairs: Count | None = None
    ablate: bool = True
    controls: bool = True

    @property
    def display_name(self) -> str:
        return self.label or Path(self.name).name


class AblationSettings(_ConfigTable):
    fills: list[Literal["zero", "mean", "resample"]] = ["zero", "mean"]
    controls: Annotated[int, Field(ge=0)] = 4
    percents: list[Percent] = []
    max_pairs: Count | None = None


class ControlSettings(_ConfigTable):
    confounds: list[Name] = ["length", "last_token", "word", "surprisal", "word_surprisal"]
    untrained: bool = True
    specificity: list[Literal["contrast", "attribution"]] = ["contrast"]
    dose: bool = True
    certainty: bool = True
    max_pairs: Count = 200
    test_pairs: Count = 40


class LanguageSettings(_ConfigTable):
    similarity: Name = "uriel"
    equal_pairs: Annotated[int, Field(ge=2)] | None = None


class Config(_ConfigTable):
    models: Annotated[list[ModelEntry], BeforeValidator(_expand_names), Field(min_length=1)] = [ModelEntry(name="gpt2")]
    benchmarks: Annotated[list[BenchmarkEntry], BeforeValidator(_expand_names), Field(min_length=1)] = [
        BenchmarkEntry(name="sample", max_pairs=100)
    ]
    protocol: Annotated[Literal["default", "paper"], BeforeValidator(_to_lowercase)] = "default"
    site: Annotated[str, _make_choice_validator("site", SITES)] = "resid"
    pooling: Name | None = None
    statistic: Annotated[
        str, _make_choice_validator("statistic", [name for name, s in STATISTICS.items() if not s.uses_head_vectors])
    ] = "welch_t"
    percent: Percent = 1.0
    percents: list[Percent] = [0.5, 1.0, 5.0]
    folds: list[Annotated[int, Field(ge=2)]] = [2, 5]
    sublayers: bool = True
    max_pairs: Count | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    dtype: Dtype = "float32"
    device: Name | None = None
    ablation: AblationSettings = AblationSettings()
    controls: ControlSettings = ControlSettings()
    languages: LanguageSettings = LanguageSettings()

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        benchmarks = [entry.display_name for entry in self.benchmarks]
        for kind, names in (("models", [entry.display_name for entry in self.models]), ("benchmarks", benchmarks)):
            if duplicates := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"two {kind} are called {duplicates[0]!r}. Remove one, or give it a label")
        for model in self.models:
            steps = [Path(checkpoint).name for checkpoint in model.checkpoints]
            if duplicates := [step for step in steps if steps.count(step) > 1]:
                raise ValueError(f"two checkpoints of {model.display_name} are called {duplicates[0]!r}. Rename one")
            if unknown := set(model.benchmarks or ()).difference(benchmarks):
                raise ValueError(f"{model.display_name} asks for {min(unknown)!r}, which is not among {benchmarks}")
        return self


def read_config(source: PathLike | Mapping[str, Any] | Config | None) -> Config:
    """Read `source`: a TOML file, whose paths are relative to that file, or a dict with the same keys."""
    if isinstance(source, Config):
        return source
    if source is None or isinstance(source, Mapping):
        return _validate_config(dict(source or {}), "The configuration")
    file = Path(source).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}. Check the name and the working directory.")
    try:
        data = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'{file} is not valid TOML: {error}. Keys look like: models = ["gpt2"]') from None
    return _resolve_paths(_validate_config(data, str(file)), file.resolve().parent)


def _validate_config(data: dict[str, Any], source: str) -> Config:
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            location = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in detail["loc"])[1:]
            message = detail["msg"].removeprefix("Value error, ").removesuffix(".")
            actual = "" if detail["type"] in ("value_error", "missing") else f", not {detail['input']!r}"
            problems.append(f"{location + ': ' if location else ''}{message}{actual}.")
        raise InputError(f"{source}: {' '.join(problems)}") from None


def _resolve_paths(config: Config, directory: Path) -> Config:

    def resolve_path(name: str) -> str:
        is_path = name.startswith(".") or (name.lower() not in CATALOG and (directory / name).exists())
        return str((directory / name).resolve()) if is_path else name

    models = [
        model.model_copy(
            update={"name": resolve_path(model.name), "checkpoints": list(map(resolve_path, model.checkpoints))}
        )
        for model in config.models
    ]
    benchmarks = [entry.model_copy(update={"name": resolve_path(entry.name)}) for entry in config.benchmarks]
    languages = config.languages.model_copy(update={"similarity": resolve_path(config.languages.similarity)})
    return config.model_copy(update={"models": models, "benchmarks": benchmarks, "languages": languages})
