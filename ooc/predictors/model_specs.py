"""Resolve model names and settings into `ModelSpec`s: the predictor, and the terms adjusted for or added."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from ooc.errors import InputError, format_suggestion
from ooc.options.declare import ListParser, parse_options, parse_sections
from ooc.options.studies import CustomModelOptions
from ooc.options.sumstats import SHARED_SETTINGS, SumstatsOptions
from ooc.phenotypes.design import PCS_TERM
from ooc.phenotypes.reading import GROUP_TERM
from ooc.predictors.protocol import Predictor
from ooc.predictors.prs.grs import Grs
from ooc.predictors.registry import DEFAULT_MODELS, PREDICTORS, load_predictor_class
from ooc.predictors.wrappers import ConditionalPredictor, PerTraitPredictor, RestrictedPredictor, SummedPredictor

ANCESTRY = "ancestry"
STACK = "stack"
MODELS = "models"
BEST = "best"
SUBFOLDS = "subfolds"
# By suffix of a model name: the terms adjusted for while fitting, and those added to the prediction.
_SUFFIX_TERMS = {"adj": ((PCS_TERM,), ()), "unadj": ((), ())}
_RESERVED_NAMES = (
    ANCESTRY,
    STACK,
    GROUP_TERM,
    PCS_TERM,
    "vs",
    "FID",
    "IID",
    "trait",
    "fold",
    "observed",
    "baseline",
    *PREDICTORS,
)
_STUDY_TABLES = ("tables", "cohorts", "experiments", "simulate", "stand_in", "ancestry_simulation")
_CLUSTER_TABLE = "cluster"
_CUSTOM_MODEL_KEYS = [field.name for field in dataclasses.fields(CustomModelOptions)]
_EXTERNAL_INPUT_KEYS = {"external": "weights", "sumstats": "sumstats", "sumstats_joint": "sumstats"}  # by predictor
ModelSettings = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class ModelSpec:
    """One model to validate or fit: a predictor, a combination of `members`, or covariate terms alone."""

    name: str
    predictor: Predictor | None = None  # None: the added terms alone
    adjusted_terms: tuple[str, ...] = ()
    added_terms: tuple[str, ...] = ()
    members: tuple[str, ...] = ()  # of a stack
    combination: str | None = None  # BEST or SUBFOLDS, in place of stacking
    keep_scores: bool = False  # every fit's score at every setting, unscaled
    keep_inner_fits: bool = False  # make inner fits, even if nothing is tuned or scaled on them
    # For a model in a series: the series name, the setting that varies, and this model's value.
    series_point: tuple[str, str, Any] | None = None
    is_reported: bool = True  # False: it is only a member of a stack, without predictions or accuracy of its own
    withheld_sources: frozenset[str] = frozenset()  # GWAS that included the cohort, which are not fitted

    @property
    def predicts_ancestry(self) -> bool:
        """Whether the prediction includes what the PCs predict: as added terms, or by not adjusting for them."""
        return bool(self.added_terms) or not self.adjusted_terms

    @property
    def is_external(self) -> bool:
        """Whether the model's weights were estimated on other data."""
        return self.predictor is not None and self.predictor.is_external

    @property
    def refits_gwas(self) -> bool:
        """Whether the model fits an external GWAS together with the training rows."""
        return self.predictor is not None and self.predictor.unwrap().refits_gwas


def is_term(name: str) -> bool:
    """Return whether `name` is a valid entry of `adjust` or `add`: the PCs, the first N of them, or the group."""
    return bool(re.fullmatch(rf"{PCS_TERM}(:[1-9][0-9]*)?|{GROUP_TERM}", name))


def _find_per_trait_settings(settings: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the trait names of each of the `settings` whose value is a table by trait."""
    return {key: list(value) for key, value in settings.items() if isinstance(value, Mapping)}


def _find_inapplicable_keys(custom: CustomModelOptions) -> set[str]:
    """Return the keys of a model's table that have no effect on the kind of model that `custom` describes."""
    keys = {"members", "combine"} if custom.predictor else set(_CUSTOM_MODEL_KEYS) - {"add", "members", "combine"}
    if not custom.members:
        keys.add("combine")
    elif custom.combine != STACK:
        keys.add("add")
    if not custom.without:
        keys |= {"conditional", "partner_r2"}
    return keys


def _format_section_hint(section: str) -> str:
    """Return a sentence that says where the settings table `section` belongs, or suggests a valid name."""
    if section == _CLUSTER_TABLE:
        return f"Pass that table as the keyword {section}=, not inside settings=."
    if section in _STUDY_TABLES:
        return f"[{section}] is a top-level table of a study file, for `ooc run`."
    return format_suggestion(section, [*PREDICTORS, MODELS, *_STUDY_TABLES, _CLUSTER_TABLE])


class ModelCatalog:
    """The preset models, and those that `settings` define. Every table is checked, used or not."""

    def __init__(self, settings: ModelSettings | None) -> None:
        self._settings = dict(settings or {})
        self._predictors: dict[str, Predictor] = {}  # by base name, so that NAME.adj shares NAME's passes
        self._gwas_sets: dict[tuple[Any, ...], Any] = {}  # the first `GwasSet` that was built with given settings
        try:
            tables = parse_sections(self._settings.pop(MODELS, {}))
        except ValueError:
            raise InputError(f"{MODELS} holds a table for each model, such as [{MODELS}.NAME].") from None
        if unknown_sections := self._settings.keys() - PREDICTORS.keys():
            section = min(unknown_sections)
            raise InputError(
                f"Unknown settings {section}.*: no predictor has that name. {_format_section_hint(section)}"
            )
        self.custom_models = {name: self._parse_custom_model(name, table) for name, table in tables.items()}
        self._series = {
            f"{name}_{value}": (name, custom.vary, value)
            for name, (custom, predictor_settings) in self.custom_models.items()
            if custom.vary
            for value in ListParser(lambda value: value)(predictor_settings[custom.vary])
        }
        for name in [*self._settings, *self.custom_models]:
            self.build_specs([name])

    @staticmethod
    def _parse_custom_model(name: str, table: Mapping[str, Any]) -> tuple[CustomModelOptions, dict[str, Any]]:
        """Validate the `table` of model `name`. Return its model options and its predictor's unparsed settings."""
        prefix = f"{MODELS}.{name}"
        table = {key.replace("-", "_"): value for key, value in table.items()}
        if name in _RESERVED_NAMES or not re.fullmatch(r"\w[\w-]*", name):
            raise InputError(
                f"{prefix}: that name is taken, or has more than letters, digits, _ and -. Choose another."
            )
        model_settings = {key: value for key, value in table.items() if key in _CUSTOM_MODEL_KEYS}
        predictor_settings = {key: value for key, value in table.items() if key not in _CUSTOM_MODEL_KEYS}
        custom = parse_options(CustomModelOptions, model_settings, f"{prefix}.")
        valid_keys = list(_CUSTOM_MODEL_KEYS)
        if custom.predictor:
            if custom.predictor not in PREDICTORS:
                hint = format_suggestion(custom.predictor, PREDICTORS)
                raise InputError(f"{prefix}.predictor = {custom.predictor!r}. {hint}")
            valid_keys += [field.name for field in dataclasses.fields(load_predictor_class(custom.predictor))]  # type: ignore[arg-type]
        if unknown_keys := predictor_settings.keys() - valid_keys:
            key = unknown_keys.pop()
            raise InputError(f"Unknown option {prefix}.{key}. {format_suggestion(key, valid_keys)}")
        if inapplicable_keys := _find_inapplicable_keys(custom) & table.keys():
            key = inapplicable_keys.pop()
            raise InputError(
                f"{prefix}.{key} has no effect in this model. See docs/study-files.md for its three kinds."
            )
        for key in ("adjust", "add"):
            for term in getattr(custom, key):
                if not is_term(term):
                    hint = format_suggestion(term, [PCS_TERM, f"{PCS_TERM}:2", GROUP_TERM])
                    raise InputError(f"{prefix}.{key} has {term!r}. {hint}")
        if custom.vary and custom.vary not in predictor_settings:
            raise InputError(f"{prefix}.vary = {custom.vary!r}: list that setting's values in the same table.")
        return custom, predictor_settings

    def _get_predictor_settings(self, name: str) -> dict[str, Any]:
        """Return the predictor settings of model `name`: the predictor's table, overridden by the model's."""
        if name in self._series:
            series, key, value = self._series[name]
            return self._get_predictor_settings(series) | {key: value}
        custom, overrides = self.custom_models.get(name, (CustomModelOptions(predictor=name), {}))
        return self._get_default_settings(custom.predictor or "") | overrides

    def _get_default_settings(self, predictor_name: str) -> dict[str, Any]:
        """Return the table of `predictor_name`, on top of the table that it shares with another predictor."""
        sections = SHARED_SETTINGS.get(predictor_name, predictor_name), predictor_name
        return {
            key.replace("-", "_"): value for name in sections for key, value in self._settings.get(name, {}).items()
        }

    def _build_base_predictor(self, predictor_name: str, name: str, trait: str | None) -> Predictor:
        """Build the unwrapped predictor of model `name`, taking per-trait settings for `trait`."""
        prefix = f"{name}." if name == predictor_name else f"{MODELS}.{self._series.get(name, [name])[0]}."
        settings = self._get_predictor_settings(name)
        for key, traits in _find_per_trait_settings(settings).items():
            if trait not in traits:
                raise InputError(f"{prefix}{key} is given by trait, but not for {trait or 'any'}.")
            settings[key] = settings[key][trait]
        predictor = parse_options(load_predictor_class(predictor_name), settings, prefix)
        if isinstance(predictor, SumstatsOptions) and (predictor.has_only_gwas or predictor.list_gwas_sources()):
            from ooc.predictors.prs.gwas_set import GwasSet  # its readers are slow to import

            gwas_set = GwasSet.from_options(predictor)
            # Settings may be tables, which are compared by identity.
            identity = (
                SHARED_SETTINGS.get(predictor_name, predictor_name),
                *sorted((key, id(settings[key])) for key in settings),
            )
            gwas_set.share_fits(self._gwas_sets.setdefault(identity, gwas_set))
            return gwas_set
        return predictor

    def _build_predictor(self, name: str, custom: CustomModelOptions) -> Predictor:
        """Build the predictor of model `name`, inside the wrappers that `custom` and per-trait settings need."""
        for key in ("without", "plus"):
            grs_models = [
                "grs",
                *(other for other, (model, _) in self.custom_models.items() if model.predictor == "grs"),
            ]
            if (other := getattr(custom, key)) and other not in grs_models:
                raise InputError(
                    f"{MODELS}.{name}.{key} = {other!r} is no grs model. {format_suggestion(other, grs_models)}"
                )

        def build_for_trait(trait: str | None) -> Predictor:
            predictor = self._build_base_predictor(str(custom.predictor), name, trait)
            if custom.pruned or custom.without:
                risk_score = (
                    cast(Grs, self._build_base_predictor("grs", custom.without, trait)) if custom.without else None
                )
                predictor = RestrictedPredictor(predictor, custom.pruned, risk_score, custom.partner_r2)
                if risk_score and custom.conditional:
                    predictor = ConditionalPredictor(predictor, risk_score)
            if custom.plus:
                predictor = SummedPredictor(predictor, self._build_base_predictor("grs", custom.plus, trait))
            return predictor

        for model_name in filter(None, [name, custom.without, custom.plus]):
            for key, traits in _find_per_trait_settings(self._get_predictor_settings(model_name)).items():
                if traits:
                    by_trait = tuple((trait, build_for_trait(trait)) for trait in traits)
                    return PerTraitPredictor(by_trait[0][1], by_trait, f"{model_name}.{key}")
        return build_for_trait(None)

    def list_default_models(self) -> list[str]:
        """Return the custom models, or else the default ones, and those whose input is given but which none uses."""
        used_predictors = {custom.predictor for custom, _ in self.custom_models.values()}
        if self.custom_models:  # which replace the default stack
            used_predictors |= SHARED_SETTINGS.keys()
        external_names = [
            name
            for name, key in _EXTERNAL_INPUT_KEYS.items()
            if key in self._get_default_settings(name) and name not in used_predictors
        ]
        return [*(self.custom_models or DEFAULT_MODELS), *external_names]

    def _expand_series(self, names: Sequence[str]) -> list[str]:
        """Return `names` without duplicates, and with each series replaced by its models."""
        models_by_series = {
            name: [model for model, (series_name, *_) in self._series.items() if series_name == name] for name in names
        }
        return list(dict.fromkeys(model for name in names for model in models_by_series[name] or [name]))

    def build_spec(self, name: str) -> ModelSpec:
        """Return the spec of the single model `name`, or raise InputError if there is none."""
        if name == ANCESTRY:
            return ModelSpec(name, added_terms=(PCS_TERM,))
        base, _, suffix = name.rpartition(".")
        if suffix not in _SUFFIX_TERMS:
            base = name
            suffix = ""
        series_point = self._series.get(base)
        tables = {model: CustomModelOptions(predictor=model) for model in PREDICTORS}
        tables |= {model: custom for model, (custom, _) in self.custom_models.items()}
        custom = tables.get(series_point[0] if series_point else base)
        if custom is None or (suffix and not custom.predictor) or (custom.vary and not series_point):
            suffixable_names = [model for model, custom in tables.items() if custom.predictor and not custom.vary]
            suffixable_names += self._series
            names = [
                ANCESTRY,
                *tables,
                STACK,
                *(f"{model}.{suffix_name}" for model in suffixable_names for suffix_name in _SUFFIX_TERMS),
            ]
            raise InputError(
                f"Unknown model {name!r}. {format_suggestion(name, set(names) - {name} if custom else names)}"
            )
        if not custom.predictor:
            members = tuple(self._expand_series(custom.members))
            combination = None if custom.combine == STACK else custom.combine
            return ModelSpec(name, added_terms=tuple(custom.add), members=members, combination=combination)
        adjusted_terms, added_terms = _SUFFIX_TERMS.get(suffix, (tuple(custom.adjust), tuple(custom.add)))
        if base not in self._predictors:
            self._predictors[base] = self._build_predictor(base, custom)
        return ModelSpec(
            name, self._predictors[base], adjusted_terms, added_terms, series_point=None if suffix else series_point
        )

    def build_specs(self, names: Sequence[str]) -> list[ModelSpec]:
        """Return specs in the order of `names`. A combination follows its members, which are added if absent."""
        specs: dict[str, ModelSpec] = {}

        def add_spec(name: str, ancestors: tuple[str, ...]) -> None:
            if name in ancestors:
                raise InputError(f"{MODELS}.{name}.members leads back to {name} itself.")
            if name == STACK:
                raise InputError(f"{MODELS}.{ancestors[-1]}.members cannot hold {STACK}. List that stack's models.")
            spec = self.build_spec(name)
            if ancestors and spec.combination == SUBFOLDS:
                raise InputError(f"{MODELS}.{ancestors[-1]}.members: {name} has no inner predictions to combine.")
            for member in spec.members:
                add_spec(member, (*ancestors, name))
            specs.setdefault(name, spec)

        for name in self._expand_series([name for name in names if name != STACK]):
            add_spec(name, ())
        if STACK in names:
            members = tuple(name for name, spec in specs.items() if spec.combination != SUBFOLDS)
            if not members:
                raise InputError(
                    "stack combines the other models listed, and there are none. Try --model prs,gblup,stack."
                )
            specs[STACK] = replace(self.build_spec(ANCESTRY), name=STACK, members=members)
        return list(specs.values())


def build_model_specs(names: Sequence[str], settings: ModelSettings | None) -> list[ModelSpec]:
    """Return the specs of `names`; without `names`, of the models in `settings`, or else of the default models."""
    catalog = ModelCatalog(settings)
    return catalog.build_specs(names or catalog.list_default_models())


def collect_terms(specs: Sequence[ModelSpec]) -> set[str]:
    """Return every term that any of the `specs` adjusts for or adds."""
    return {term for spec in specs for term in (*spec.adjusted_terms, *spec.added_terms)}
