"""A fitted model: a weight per variant, loadings of the PCs, and a few coefficients."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

import ooc
from ooc.engine.disk import write_file_atomically
from ooc.engine.permissions import compute_permission_mask, set_permissions
from ooc.errors import InputError, format_suggestion
from ooc.formats.writers.weight_export import write_pgs_catalog, write_plink2_score
from ooc.genotypes.opening import GenotypeSource
from ooc.genotypes.variants.matching import VariantMatch, match_variants
from ooc.genotypes.view import Genotypes
from ooc.models.coding_checks import check_ploidy
from ooc.models.extensions import iterate_parts
from ooc.models.model_file import ModelParameters, write_model
from ooc.models.private_file import get_private_path, remove_stale_private_file, write_private_forms
from ooc.options.groups import FileName
from ooc.options.model_export import EXPORT_FORMATS
from ooc.options.scoring import MIN_MATCHED_FRACTION
from ooc.run_record import get_logger

logger = get_logger(__name__)

_PRIVATE_MODE = 0o600
_DEVICE_DIRECTORIES = (Path("/dev"), Path("/dev/fd"))


class ModelMatch(NamedTuple):
    match: VariantMatch
    variance_fractions: np.ndarray  # of each equation's `genetic`


@dataclass(frozen=True, eq=False, repr=False)
class Model(ModelParameters):
    """One or more equations on the same variants.

    With x = copies of the effect allele - 2p, score = x . score_weights, PCs = x . pc_loadings,
    ancestry = PCs . pc_slopes and genetic = score + ancestry. p is the frequency in training, so a missing call or an
    absent variant adds 0, whoever else is scored. Each PC has variance 1 in training. The `extensions` hold the
    uncertainty of the weights and, in a private model, further terms of the score.
    """

    def __repr__(self) -> str:
        names = ", ".join(f"{equation.model} for {equation.trait}" for equation in self.equations)
        return f"<Model: {names}; {len(self.variants):,} variants>"

    @property
    def pc_count(self) -> int:
        return self.pc_loadings.shape[1]

    @property
    def pc_slopes(self) -> np.ndarray:
        """(PCs, equations)."""
        return np.column_stack([equation.pc_slopes or np.zeros(self.pc_count) for equation in self.equations])

    @property
    def weights(self) -> np.ndarray:
        """(variants, equations): the weights of `genetic`, which include the PC terms."""
        return self.score_weights + np.einsum("vk,ke->ve", self.pc_loadings, self.pc_slopes)

    @cached_property
    def genotype_variances(self) -> np.ndarray:
        """Each variant's binomial variance: 2p(1 - p) in a diploid."""
        frequency = self.variants["frequency"].to_numpy()
        return 4 * frequency * (1 - frequency) / self.ploidy

    @property
    def is_private(self) -> bool:
        """Whether the model file holds data of individual training samples."""
        return bool(self.private_contents)

    @property
    def has_private_file(self) -> bool:
        """Whether `save` also writes MODEL.private."""
        return not self.is_private and any(extension.private_reliability for extension in self.extensions)

    @property
    def extension_bytes(self) -> int:
        arrays = {id(part): part for part in iterate_parts(self.extensions) if isinstance(part, np.ndarray)}
        return sum(array.nbytes for array in arrays.values())

    @property
    def inclusion_probabilities(self) -> pd.DataFrame | None:
        """Each variant's posterior inclusion probability and weight, by trait; None unless a predictor samples them."""
        return pd.concat(self.iterate_inclusion_tables(), ignore_index=True) if self.has_posterior else None

    @property
    def has_posterior(self) -> bool:
        return any(extension.posterior for extension in self.extensions)

    def iterate_inclusion_tables(self) -> Iterator[pd.DataFrame]:
        """Yield the rows of `inclusion_probabilities` for one trait at a time."""
        variants = self.variants[["chrom", "pos", "id", "effect", "other"]]
        variants = variants.rename(columns={"effect": "effect_allele", "other": "other_allele"})
        for equation, extension, weights in zip(
            self.equations, self.get_extensions(), self.score_weights.T, strict=True
        ):
            if posterior := extension.posterior:
                yield variants.iloc[posterior.scaling.rows].assign(
                    trait=equation.trait,
                    weight=weights[posterior.scaling.rows] * 2 / self.ploidy,
                    inclusion_probability=posterior.inclusion_probabilities,
                )

    def describe_privacy(self) -> str:
        """Return the warning for a private model."""
        return (
            f"This model is private: it holds {' and '.join(self.private_contents)}. "
            "Only its owner can read the file. Share it only as you would the training data."
        )

    def summary(self) -> list[str | pd.DataFrame]:
        rows = [
            (
                equation.trait,
                equation.model,
                equation.samples,
                max([int(np.count_nonzero(weights)), *(len(kernel.scaling) for kernel in extension.kernels)]),
            )
            for equation, extension, weights in zip(
                self.equations, self.get_extensions(), self.score_weights.T, strict=True
            )
        ]
        table = pd.DataFrame(rows, columns=["trait", "model", "samples", "variants"])
        return [table, self.describe_privacy()] if self.is_private else [table]

    def predict(self, genotypes: GenotypeSource, /, **options: Any) -> ooc.PredictResult:
        """Predict the samples of `genotypes`. The keywords and the result are those of `ooc.predict`."""
        return ooc.predict(self, genotypes, **options)

    def only(self, trait: str) -> Self:
        """Return the model of `trait` alone."""
        indices = [index for index, equation in enumerate(self.equations) if equation.trait == trait]
        if not indices:
            hint = format_suggestion(trait, (equation.trait for equation in self.equations))
            raise InputError(f"The model has no trait {trait!r}. {hint}")
        equations = tuple(self.equations[index] for index in indices)
        extensions = tuple(self.extensions[index] for index in indices) if self.extensions else ()
        model = replace(self, score_weights=self.score_weights[:, indices], equations=equations, extensions=extensions)
        return model.drop_unused_variants()

    def drop_unused_variants(self) -> Self:
        """Return the model without the variants that no prediction depends on."""
        is_used = self.score_weights.any(axis=1)
        if is_used.any() or self.pc_slopes.any():
            is_used |= self.pc_loadings.any(axis=1)
        for extension in self.extensions:
            for scaling in extension.scalings:
                is_used[scaling.rows] = True
        new_rows = np.cumsum(is_used) - 1
        return replace(
            self,
            variants=self.variants[is_used].reset_index(drop=True),
            score_weights=self.score_weights[is_used],
            pc_loadings=self.pc_loadings[is_used],
            pc_effects=self.pc_effects[is_used],
            extensions=tuple(extension.renumber_variants(new_rows) for extension in self.extensions),
        )

    def compute_matched_fractions(self, weights: np.ndarray, match: VariantMatch) -> np.ndarray:
        """Return, for each column of `weights`, the matched fraction of the sum of weight^2 x 2p(1 - p)."""
        matched = np.einsum("v,vk,vk->k", self.genotype_variances * match.is_matched, weights, weights)
        total = np.einsum("v,vk,vk->k", self.genotype_variances, weights, weights)
        return np.divide(matched, total, out=np.ones(len(total)), where=total > 0)

    def match_genotypes(
        self,
        genotypes: Genotypes,
        min_matched: float = MIN_MATCHED_FRACTION,
        name: str = "the model",
        match_by: str | None = None,
    ) -> ModelMatch:
        """Match the variants to those of `genotypes`, without a pass. Messages call the model `name`.

        Refuse if less than `min_matched` of the variance of any equation's `genetic` or `score` is matched.
        """
        check_ploidy(name, self.ploidy, genotypes)
        match = match_variants(self.variants, genotypes.variants, name=name, min_matched=0, match_by=match_by)
        genetic_fractions = self.compute_matched_fractions(self.weights, match)
        lowest_fractions = np.minimum(genetic_fractions, self.compute_matched_fractions(self.score_weights, match))
        for index, extension in enumerate(self.extensions):
            for kernel in extension.kernels:
                kernel_fraction = kernel.scaling.compute_matched_fraction(match)
                genetic_fractions[index] = min(genetic_fractions[index], kernel_fraction)
                lowest_fractions[index] = min(lowest_fractions[index], kernel_fraction)
        for equation, fraction in zip(self.equations, lowest_fractions, strict=True):
            outcome = f"{fraction:.1%} of the variance of {equation.model}'s score for {equation.trait} is matched"
            if fraction < min_matched:
                raise InputError(
                    f"{name}: {outcome} in {genotypes.source.name}, under the limit of {min_matched:.0%}."
                    f"{match.describe_unmatched()} Check that the genotypes are on the model's build"
                    f"{f' ({self.build})' if self.build else ''} and that every chromosome is given, "
                    "or lower the limit with --min-matched."
                )
            logger.info(outcome)
        return ModelMatch(match, genetic_fractions)

    @contextmanager
    def _write_file(self, path: FileName, *, is_private: bool = False) -> Iterator[Path]:
        """Yield a temporary path for `path`. A new file is no more open than `input_paths`.

        With `is_private`, only its owner has access, whatever the mode of a file that it replaces.
        """
        target = Path(path).expanduser()
        is_new = not target.exists()
        with write_file_atomically(target) as temporary_path:
            yield temporary_path
            if is_private and temporary_path.is_file():
                set_permissions(temporary_path if is_new else target, _PRIVATE_MODE)  # a target passes its mode on
            elif is_new:
                status = temporary_path.stat()
                mask = compute_permission_mask(self.input_paths, target, status.st_gid)
                set_permissions(temporary_path, status.st_mode & mask)

    def save(self, path: FileName) -> None:
        """Write the file that `ooc.load_model` and `ooc predict` read, and `path`.private if `has_private_file`.

        The private file of a model that this one replaces is deleted.
        """
        with self._write_file(path, is_private=self.is_private) as temporary_path:
            write_model(self, temporary_path)
        if not Path(path).expanduser().is_file() or Path(path).parent in _DEVICE_DIRECTORIES:
            return
        remove_stale_private_file(get_private_path(path), self.digest)
        if self.has_private_file:
            forms = tuple(extension.private_reliability for extension in self.extensions)
            with self._write_file(get_private_path(path), is_private=True) as temporary_path:
                write_private_forms(forms, self.digest, temporary_path)

    def export(self, path: FileName, *, export_ancestry: bool = False, export_format: str = EXPORT_FORMATS[0]) -> None:
        """Write the weights of `score`, or with `export_ancestry` those of `genetic`, to `path`.

        A program that sums them gets that column plus a constant, less the private terms of a private model.
        """
        if export_format not in EXPORT_FORMATS:
            raise InputError(f"export_format is {export_format!r}, but must be {' or '.join(EXPORT_FORMATS)}.")
        if len(self.equations) > 1:
            raise InputError("A scoring file holds one trait. Export `model.only(TRAIT)`.")
        (equation,) = self.equations
        weights = (self.weights if export_ancestry else self.score_weights)[:, 0]
        if not weights.any():
            raise InputError(f"{equation.model} gave no variant a weight, so there is nothing to export.")
        if equation.pc_slopes is None and not export_ancestry:
            logger.warning("The model was saved in format 1, so the export includes any PC terms. Refit to omit them.")
        if self.is_private:
            logger.warning(
                f"The export is a weight per variant, and leaves out {' and '.join(self.private_contents)}. "
                "Its sums differ from the model's `score`."
            )
        variants = self.variants[weights != 0]
        weights = weights[weights != 0] * (2 / self.ploidy)
        with self._write_file(path) as temporary_path:
            if export_format == "plink2":
                write_plink2_score(temporary_path, variants, weights)
            else:
                name = f"{equation.trait}_{equation.model}"
                write_pgs_catalog(temporary_path, variants, weights, name=name, trait=equation.trait, build=self.build)
