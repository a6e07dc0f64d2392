"""Replace the placeholders "simulated:NAME" in a study with the data of a simulated cohort."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ooc.errors import InputError, format_suggestion
from ooc.options.commands import StudyOptions
from ooc.options.simulation import PopulationOptions
from ooc.simulate.cohort import generate_cohort

SIMULATED_PREFIX = "simulated:"
_KNOWN_VARIANT_COUNT = 12  # the strongest external associations, listed as "known.TRAIT"


def _replace_placeholders(value: Any, key: str, resolve: Callable[[str, str], Any]) -> Any:
    """Return `value` with each placeholder replaced by `resolve(dotted key, NAME)`. `key` is that of `value`."""
    if isinstance(value, Mapping):
        return {name: _replace_placeholders(item, f"{key}.{name}".lstrip("."), resolve) for name, item in value.items()}
    if isinstance(value, list | tuple) and len(value) == 1 and str(value[0]).startswith(SIMULATED_PREFIX):
        value = value[0]
    if isinstance(value, str) and value.startswith(SIMULATED_PREFIX):
        return resolve(key, value.removeprefix(SIMULATED_PREFIX))
    return value


def list_simulated_keys(study: Mapping[str, Any]) -> list[str]:
    """Return the dotted keys of `study` whose values are placeholders."""
    keys: list[str] = []
    _replace_placeholders(study, "", lambda key, _: keys.append(key))
    return keys


def _simulate_inputs(options: StudyOptions) -> dict[str, Any]:
    """Simulate a cohort, and return the value of each placeholder name."""
    cohort = generate_cohort(options.simulate or PopulationOptions(), options.seed)
    table = cohort.table.copy()
    for trait in set(options.log_transform) & cohort.external_weights.keys():
        table[trait] = np.exp(table[trait] / 4)
    inputs = {"genotypes": cohort.genotypes, "pheno": table}
    for number, (_, rows) in enumerate(table.groupby("cohort"), 1):
        inputs[f"samples.{number}"] = rows[["FID", "IID"]]
    for trait, weights in cohort.external_weights.items():
        frequency = weights["allelefrequency_effect"]
        top_indices = (weights["effect_weight"] ** 2 * frequency * (1 - frequency)).nlargest(_KNOWN_VARIANT_COUNT).index
        inputs |= {f"weights.{trait}": weights, f"known.{trait}": weights["rsID"][top_indices].tolist()}
    return inputs


def substitute_simulated_inputs(study: Mapping[str, Any], options: StudyOptions) -> dict[str, Any]:
    """Return `study` with its placeholders replaced. Raise InputError if it mixes them with real genotypes."""
    simulated_keys = list_simulated_keys(study)
    genotype_keys = ["genotypes"] if "genotypes" in study else []
    genotype_keys += [
        f"cohorts.{name}.genotypes" for name, cohort in (options.cohorts or {}).items() if "genotypes" in cohort
    ]
    if real_keys := [key for key in genotype_keys if key not in simulated_keys]:
        raise InputError(
            f"{real_keys[0]} names real genotypes, but these are still simulated: {', '.join(simulated_keys)}."
        )
    inputs = _simulate_inputs(options)

    def get_input(key: str, name: str) -> Any:
        if name not in inputs:
            raise InputError(
                f"{key} = '{SIMULATED_PREFIX}{name}': there is no simulated input of that name. "
                f"{format_suggestion(name, inputs)}"
            )
        return inputs[name]

    return _replace_placeholders(study, "", get_input)
