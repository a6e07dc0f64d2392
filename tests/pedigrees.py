"""A small simulated pedigree with genotypes and records, and dense float64 oracles that share no code with ooc."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import minimize

import ooc
from tests.cohorts import standardize_copies


def simulate_parents(rng, founder_count, generation_count, generation_size):
    """Return (animals, 2) parents with overlapping generations, selfing, and unknown parents as -1."""
    parents = np.full((founder_count, 2), -1)
    for _ in range(generation_count):
        start = max(0, len(parents) - 2 * generation_size)
        sires = rng.choice(rng.integers(start, len(parents), 1 + generation_size // 10), generation_size)
        dams = rng.integers(start, len(parents), generation_size)
        offspring = np.column_stack([sires, np.where(rng.random(generation_size) < 0.03, sires, dams)])
        parents = np.vstack([parents, np.where(rng.random(offspring.shape) < 0.04, -1, offspring)])
    return parents.astype(np.int32)


def compute_tabular_relationships(parents):
    """Return A by the tabular method."""
    matrix = np.zeros((len(parents) + 1, len(parents) + 1))  # the last row and column stand for an unknown parent
    for animal, (sire, dam) in enumerate(parents):
        matrix[animal, :animal] = matrix[:animal, animal] = (matrix[sire, :animal] + matrix[dam, :animal]) / 2
        matrix[animal, animal] = 1 + matrix[sire, dam] / 2
    return matrix[:-1, :-1]


def compute_single_step_relationships(additive, genomic, genotyped):
    """Return H as the inverse of A^-1 + (G*^-1 - A22^-1) on the `genotyped` animals."""
    block = np.ix_(genotyped, genotyped)
    moments = [[1, genomic.mean()], [1, genomic.diagonal().mean()]]
    offset, scale = np.linalg.solve(moments, [additive[block].mean(), additive[block].diagonal().mean()])
    inverse = np.linalg.inv(additive)
    inverse[block] += np.linalg.inv(0.95 * (offset + scale * genomic) + 0.05 * additive[block])
    inverse[block] -= np.linalg.inv(additive[block])
    return np.linalg.inv(inverse)


def drop_genes(rng, parents, variant_count):
    """Return (variants, animals) copies of ALT at unlinked variants."""
    frequencies = rng.uniform(0.2, 0.8, variant_count)
    haplotypes = np.zeros((len(parents), 2, variant_count), bool)
    for animal, side in np.ndindex(parents.shape):
        parent = parents[animal, side]
        if parent < 0:
            haplotypes[animal, side] = rng.random(variant_count) < frequencies
        else:
            haplotypes[animal, side] = np.where(rng.random(variant_count) < 0.5, *haplotypes[parent])
    return haplotypes.sum(axis=1).T.astype(float)


@dataclass
class Herd:
    parents: np.ndarray
    copies: np.ndarray  # (variants, animals)
    genotyped: np.ndarray  # animal indices
    records: pd.DataFrame  # IID animal fold sex year pen weight y; an animal has up to three

    @property
    def ids(self):
        return np.array([f"a{index}" for index in range(len(self.parents))])

    @property
    def pedigree(self):
        names = np.append(self.ids, "0")
        return pd.DataFrame({"animal": self.ids, "sire": names[self.parents[:, 0]], "dam": names[self.parents[:, 1]]})

    @property
    def folds(self):
        return self.records[["IID", "fold"]].drop_duplicates()

    def open(self):
        variant_count = len(self.copies)
        variants = pd.DataFrame({"chrom": (1 + np.arange(variant_count) * 4 // variant_count).astype(str)})
        variants = variants.assign(pos=variants.index * 1000 + 1, id=variants.index.map("v{}".format), ref="A", alt="G")
        return ooc.open(self.copies[:, self.genotyped], samples=self.ids[self.genotyped], variants=variants)

    def compute_covariance(self, kind):
        """Return the (animals, animals) matrix A, H, or G with 0 for ungenotyped animals."""
        standardized = standardize_copies(self.copies[:, self.genotyped])
        genomic = standardized @ standardized.T / standardized.any(axis=0).sum()
        if kind == "G":
            padded = np.zeros((len(self.parents), len(self.parents)))
            padded[np.ix_(self.genotyped, self.genotyped)] = genomic
            return padded
        additive = compute_tabular_relationships(self.parents)
        return additive if kind == "A" else compute_single_step_relationships(additive, genomic, self.genotyped)


def simulate_herd(seed=0, generation_size=60, genotyped_fraction=0.5, variant_count=300):
    """Simulate a trait with genetic, permanent-environment, pen, year and sex effects, and weighted residuals."""
    rng = np.random.default_rng(seed)
    parents = simulate_parents(rng, generation_size // 2, 3, generation_size)
    animal_count = len(parents)
    copies = drop_genes(rng, parents, variant_count)
    values = standardize_copies(copies) @ rng.normal(size=variant_count) / np.sqrt(variant_count)
    animals = np.repeat(np.arange(animal_count), rng.integers(4, size=animal_count))
    records = pd.DataFrame({"IID": [f"a{animal}" for animal in animals], "animal": animals})
    records["fold"] = (rng.permutation(animal_count) % 3 + 1)[animals]
    records["sex"] = rng.integers(1, 3, animal_count)[animals]
    years = rng.integers(3, size=len(animals))
    records["year"] = np.array(["y1", "y2", "y3"])[years]
    records["pen"] = rng.integers(15, size=len(animals))
    records["weight"] = rng.uniform(0.5, 3, len(animals))
    records["y"] = (
        (values + rng.normal(0, 0.8, animal_count))[animals]
        + rng.normal(0, 1, 15)[records["pen"]]
        + rng.normal(size=len(animals)) / np.sqrt(records["weight"])
        + 3 * years
        + records["sex"]
    )
    return Herd(parents, copies, np.flatnonzero(rng.random(animal_count) < genotyped_fraction), records)


@dataclass
class OracleFit:
    variances: np.ndarray  # genetic, then permanent and pen if fitted, then residual
    values: np.ndarray  # the BLUP of every animal
    reliabilities: np.ndarray


def fit_oracle(records, covariance, is_repeated):
    """Maximize the dense restricted likelihood of `records`. `is_repeated` adds year, permanent, pen and weights."""
    animals = records["animal"].to_numpy()
    design = pd.get_dummies(records[["sex", "year"] if is_repeated else ["sex"]], drop_first=True).assign(one=1)
    design = design.to_numpy(float)
    matrices = [covariance[np.ix_(animals, animals)], np.eye(len(records))]
    if is_repeated:
        pens = records["pen"].to_numpy()
        matrices[1:] = [np.equal.outer(animals, animals), np.equal.outer(pens, pens), np.diag(1 / records["weight"])]
    matrices = np.array(matrices, float)
    response = records["y"].to_numpy()

    def compute_projection(variances):
        total = np.tensordot(variances, matrices, 1)
        inverse = np.linalg.inv(total)
        gram = design.T @ inverse @ design
        log_determinant = np.linalg.slogdet(total)[1] + np.linalg.slogdet(gram)[1]
        return inverse - inverse @ design @ np.linalg.solve(gram, design.T @ inverse), log_determinant

    def compute_deviance_and_gradient(variances):
        projection, log_determinant = compute_projection(variances)
        solved = projection @ response
        return log_determinant + response @ solved, (matrices * (projection - np.outer(solved, solved))).sum(
            axis=(1, 2)
        )

    bounds = [(1e-8, None)] * len(matrices)
    variances = minimize(compute_deviance_and_gradient, np.ones(len(matrices)), jac=True, bounds=bounds, tol=1e-12).x
    projection = compute_projection(variances)[0]
    cross = variances[0] * covariance[:, animals]
    explained = ((cross @ projection) * cross).sum(axis=1)
    return OracleFit(
        variances, cross @ projection @ response, explained / (variances[0] * covariance.diagonal()).clip(min=1e-12)
    )
