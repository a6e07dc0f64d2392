"""Read a study file, resolve its relative paths, and merge the caller's overrides into it."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ooc.errors import InputError
from ooc.options.commands import StudyOptions
from ooc.options.declare import ListParser, PathKind, get_path_kind
from ooc.options.groups import FileName
from ooc.options.relatives import FAMILY_FOLDS
from ooc.options.studies import CohortOptions
from ooc.predictors.model_specs import MODELS
from ooc.predictors.registry import PREDICTORS, load_predictor_class
from ooc.study.simulated_inputs import SIMULATED_PREFIX, list_simulated_keys


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the study file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. A study file is written in TOML.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def _resolve_paths(directory: Path, value: Any, kind: PathKind) -> Any:
    """Return `value` with each file name in it resolved against `directory`."""
    is_list = kind in (PathKind.GENOTYPES, PathKind.FILES)
    if isinstance(value, Mapping):
        return {trait: _resolve_paths(directory, item, kind) for trait, item in value.items()}
    if isinstance(value, list):  # where a key takes one file, a list is of something else, such as IDs
        return [_resolve_paths(directory, item, PathKind.FILE) for item in value] if is_list else value
    if not isinstance(value, str) or re.fullmatch(rf"|{SIMULATED_PREFIX}.*|\w+://.*", value):
        return value
    if kind is PathKind.NUMBER_OR_FILE and re.fullmatch(rf"[-\d.]+|{FAMILY_FOLDS}", value):
        return value
    path = directory / Path(value).expanduser()
    exists = os.path.exists(path)  # noqa: PTH110 (Path.exists fails on a list too long to be a file's name)
    if kind is PathKind.IDS_OR_FILE and not exists:
        return value
    if is_list and "," in value and not exists:
        return _resolve_paths(directory, [item.strip() for item in value.split(",")], kind)
    return str(path)


def _resolve_table_paths(table: Any, options_class: type, directory: Path) -> None:
    """Resolve, in place, the keys that `options_class` declares as paths. `parse_options` rejects malformed values."""
    if not isinstance(table, dict):
        return
    path_kinds = {field.name: get_path_kind(field) for field in dataclasses.fields(options_class)}
    path_kinds["out"] = PathKind.DIRECTORY
    for key in table:
        if kind := path_kinds.get(key.replace("-", "_")):
            table[key] = _resolve_paths(directory, table[key], kind)


def _list_subtables(study: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return the tables [`key`.NAME] of `study`, skipping malformed ones."""
    tables = study.get(key)
    return [table for table in tables.values() if isinstance(table, dict)] if isinstance(tables, dict) else []


def _merge_tables(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `overrides` into a copy of `base`, recursively. In keys, `-` and `_` are equivalent."""
    merged = dict(base)
    base_keys = {key.replace("-", "_"): key for key in base}
    for override_key, value in overrides.items():
        key = base_keys.get(override_key.replace("-", "_"), override_key)
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = _merge_tables(merged[key], value)
        else:
            merged[key] = value
    return merged


def _restrict_to_traits(study: dict[str, Any], traits: Any) -> dict[str, Any]:
    """Return `study` without the per-trait settings of traits not in `traits`, so that a subset can be run."""
    study = dict(study)
    parse_names = ListParser(str)
    dropped_names = set(parse_names(study.get("trait", ()))) - set(parse_names(traits))
    for key in study.keys() & {"log_transform", "log-transform"}:
        study[key] = [name for name in parse_names(study[key]) if name not in dropped_names]
    if isinstance(prevalences := study.get("prevalence"), Mapping):
        study["prevalence"] = {name: value for name, value in prevalences.items() if name not in dropped_names}
    return study


def read_study(source: FileName | Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the unparsed options of `source`, merged with `overrides`.

    Paths in a study file are relative to that file; those in `overrides` are relative to the working directory.
    For simulated inputs, the table [stand_in] overrides the study, and `overrides` still take precedence.
    """
    if isinstance(source, Mapping):
        study = dict(source)
    else:
        path = Path(source).expanduser()
        study = _read_toml(path)
        _resolve_table_paths(study, StudyOptions, path.parent)
        for cohort in _list_subtables(study, "cohorts"):
            _resolve_table_paths(cohort, CohortOptions, path.parent)
        predictor_tables: list[tuple[Any, Any]] = [(name, study[name]) for name in PREDICTORS if name in study]
        predictor_tables += [(model.get("predictor"), model) for model in _list_subtables(study, MODELS)]
        for name, table in predictor_tables:
            if isinstance(name, str) and name in PREDICTORS:
                _resolve_table_paths(table, load_predictor_class(name), path.parent)
    overrides = {key: value for key, value in overrides.items() if value is not None}
    overrides = _merge_tables(overrides.pop("settings", {}), overrides)
    if "trait" in overrides:
        study = _restrict_to_traits(study, overrides["trait"])
    merged = _merge_tables(study, overrides)
    stand_in_options = merged.get("stand_in")
    if isinstance(stand_in_options, Mapping) and list_simulated_keys(merged):
        return _merge_tables(_merge_tables(study, stand_in_options), overrides)
    return merged
