"""The single-step relationship matrix H, as a product that forms none of G, A22 and their inverses.

G is tuned to a + b G, whose mean and mean diagonal are those of A22, and blended: G* = (1 - w)(a + b G) + w A22. With T
and A^11 as in `ConditionalRelationships`, H = T G* T' + (A^11)^-1 = w A + (1 - w) [T (a + b G) T' + (A^11)^-1].
"""

from collections.abc import Sequence

import numpy as np

from ooc.stats.mixed_model.covariance import CovarianceOperator
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.pedigree.additive import AdditiveRelationships, ConditionalRelationships

PEDIGREE_WEIGHT = 0.05  # w: the fraction of the genetic variance that the variants do not explain
_MAX_BLOCK_VALUES = 1 << 24  # animals times columns in one product
_BLOCK_COPY_COUNT = 3  # float64 arrays of that size


def _get_block_width(animal_count: int) -> int:
    return int(np.clip(_MAX_BLOCK_VALUES // animal_count, 4, 64))


def split_columns(column_count: int, animal_count: int) -> list[slice]:
    """Split `column_count` columns of `animal_count` rows into blocks of bounded memory."""
    width = _get_block_width(animal_count)
    return [slice(start, min(start + width, column_count)) for start in range(0, column_count, width)]


class SingleStepRelationships(CovarianceOperator):
    """H of all animals of `additive`. Row i of `genomic`, which is G, is the animal `genotyped_indices[i]`."""

    def __init__(
        self, additive: AdditiveRelationships, genomic: RelationshipOperator, genotyped_indices: np.ndarray
    ) -> None:
        self.additive = additive
        self.genomic = genomic
        self.genotyped_indices = genotyped_indices
        self.conditional = ConditionalRelationships(additive, genotyped_indices)
        genotyped_count = len(genotyped_indices)
        indicator = np.zeros((additive.row_count, 1))
        indicator[genotyped_indices] = 1
        pedigree_mean = additive.multiply(indicator)[genotyped_indices].mean() / genotyped_count
        genomic_mean = genomic.multiply(np.ones((genotyped_count, 1), np.float32)).mean(dtype=float) / genotyped_count
        genomic_variance = genomic.compute_mean_diagonals([np.ones(genotyped_count, bool)])[0] - genomic_mean
        pedigree_variance = additive.diagonal[genotyped_indices].mean() - pedigree_mean
        self.genomic_scale = float(pedigree_variance / genomic_variance) if genomic_variance > 0 else 1.0  # b
        self.genomic_offset = max(float(pedigree_mean - self.genomic_scale * genomic_mean), 0.0)  # a

    @property
    def row_count(self) -> int:
        return self.additive.row_count

    @property
    def identity(self) -> object:
        return self.additive.identity, self.genomic.identity, self.genotyped_indices

    @property
    def matrix_bytes(self) -> int:
        """The memory of any stored G, and of the temporary arrays of a product."""
        return self.genomic.matrix_bytes + 8 * _BLOCK_COPY_COUNT * self.row_count * _get_block_width(self.row_count)

    def _collect_on_ancestors(self, columns: np.ndarray) -> np.ndarray:
        """Return `columns` (animals, k) in the order of `conditional`, with other rows added to the ancestors'."""
        values = np.ascontiguousarray(columns.take(self.conditional.order, axis=0), float)
        self.conditional.ordered.add_to_parents(values, self.conditional.ancestors.row_count)
        return values

    def _multiply_block(self, columns: np.ndarray) -> np.ndarray:
        conditional = self.conditional
        ancestor_count = conditional.ancestors.row_count
        values = self._collect_on_ancestors(columns)
        ancestor_values = values[:ancestor_count]
        regressed, product = conditional.regress_on_known(ancestor_values)
        genomic_product = self.genomic_scale * self.genomic.multiply(regressed).astype(float)
        product += conditional.predict_ancestors(genomic_product + self.genomic_offset * regressed.sum(axis=0))
        product *= 1 - PEDIGREE_WEIGHT
        product += PEDIGREE_WEIGHT * conditional.ancestors.multiply(ancestor_values)
        values *= conditional.ordered.mendelian_variances[:, None]
        values[:ancestor_count] = product
        conditional.ordered.add_from_parents(values, ancestor_count)
        return values.take(conditional.positions, axis=0)

    def multiply(self, columns: np.ndarray) -> np.ndarray:
        blocks = split_columns(columns.shape[1], self.row_count)
        if len(blocks) == 1:
            return self._multiply_block(columns)
        product = np.empty(columns.shape)
        for block in blocks:
            product[:, block] = self._multiply_block(columns[:, block])
        return product

    def compute_mean_diagonals(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        """Return those of A, to which G is tuned."""
        return self.additive.compute_mean_diagonals(masks)

    def compute_diagonal(self) -> np.ndarray:
        """Return H's diagonal, from one product per genotyped animal: H - A = T (G* - A22) T'."""
        diagonal = self.additive.diagonal.copy()
        genotyped_count = len(self.genotyped_indices)
        for block in split_columns(genotyped_count, self.row_count):
            units = np.eye(genotyped_count, block.stop - block.start, -block.start)
            animal_units = np.zeros((self.row_count, units.shape[1]))
            animal_units[self.genotyped_indices] = units
            difference = self.multiply(animal_units) - self.additive.multiply(animal_units)
            diagonal += np.einsum("ij,ij->i", self.conditional.predict_animals(units), difference)
        return diagonal

    def compute_variant_effects(self, coefficients: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the effects per unit of Z within H `coefficients` (animals,), and the term of the offset a."""
        ancestor_values = self._collect_on_ancestors(coefficients[:, None])[: self.conditional.ancestors.row_count]
        regressed = (1 - PEDIGREE_WEIGHT) * self.conditional.regress_on_known(ancestor_values)[0]
        genotypes = self.genomic.genotypes
        effects = self.genomic_scale * genotypes.correlate(regressed)[:, 0] / genotypes.n_variants
        return effects, self.genomic_offset * float(regressed.sum())

    def draw_values(self, generator: np.random.Generator, draw_count: int) -> np.ndarray:
        """Draw (animals, `draw_count`) breeding values with covariance H."""
        genotypes = self.genomic.genotypes
        effects = generator.standard_normal((genotypes.n_variants, draw_count), np.float32)
        genomic_values = genotypes.combine(effects) * np.sqrt(self.genomic_scale / genotypes.n_variants)
        genomic_values += np.sqrt(self.genomic_offset) * generator.standard_normal(draw_count)
        values = self.additive.draw_values(generator, draw_count)
        values += self.conditional.predict_animals(genomic_values - values[self.genotyped_indices])
        values *= np.sqrt(1 - PEDIGREE_WEIGHT)
        values += np.sqrt(PEDIGREE_WEIGHT) * self.additive.draw_values(generator, draw_count)
        return values
