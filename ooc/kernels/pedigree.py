"""Recursions over a pedigree in which parents precede their offspring, and -1 is an unknown parent.

The numerator relationship matrix is A = (I - P)^-1 D (I - P)^-T. Row i of P has 1/2 for each known parent of animal i,
and D holds the Mendelian sampling variances. `parents` is int32 (animals, 2), and `values` float64 (animals, columns).
"""

import numpy as np

from ooc.kernels.jit import kernel

MIN_MENDELIAN_VARIANCE = 1e-9  # reached after 30 generations of selfing


@kernel
def add_to_parents(values: np.ndarray, parents: np.ndarray, coefficients: np.ndarray, start: int) -> None:
    """Multiply `values` by (I - P)^-T in place. P has `coefficients` (animals,) in the rows from `start`, else 0."""
    for animal in range(len(values) - 1, start - 1, -1):
        coefficient = coefficients[animal]
        source = values[animal]
        for side in range(2):
            parent = parents[animal, side]
            if parent >= 0:
                target = values[parent]
                for column in range(len(source)):
                    target[column] += coefficient * source[column]


@kernel
def add_from_parents(values: np.ndarray, parents: np.ndarray, coefficients: np.ndarray, start: int) -> None:
    """Multiply `values` by (I - P)^-1 in place, with P as in `add_to_parents`."""
    for animal in range(start, len(values)):
        coefficient = coefficients[animal]
        target = values[animal]
        for side in range(2):
            parent = parents[animal, side]
            if parent >= 0:
                source = values[parent]
                for column in range(len(source)):
                    target[column] += coefficient * source[column]


@kernel
def multiply_precision(values: np.ndarray, parents: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return A^-1 `values` = (I - P)' D^-1 (I - P) `values`, where D = `variances`."""
    product = np.empty_like(values)
    for animal in range(len(values)):
        row = product[animal]
        for column in range(len(row)):
            row[column] = values[animal, column]
        for side in range(2):
            parent = parents[animal, side]
            if parent >= 0:
                for column in range(len(row)):
                    row[column] -= 0.5 * values[parent, column]
        precision = 1 / variances[animal]
        for column in range(len(row)):
            row[column] *= precision
        for side in range(2):
            parent = parents[animal, side]
            if parent >= 0:
                for column in range(len(row)):
                    product[parent, column] -= 0.5 * row[column]
    return product


@kernel
def eliminate_offspring(parents: np.ndarray, variances: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Return each animal's variance given its parents and the descendants in the mask `is_known`; 0 if it is known.

    This is a Cholesky factorization of the unknown animals' block of A^-1 that drops the entries between mates.
    """
    precisions = np.zeros(len(parents))  # contributed by each animal's offspring
    conditional_variances = np.zeros(len(parents))
    for animal in range(len(parents) - 1, -1, -1):
        contribution = 1 / variances[animal]
        if not is_known[animal]:
            conditional_variances[animal] = 1 / (contribution + precisions[animal])
            contribution *= precisions[animal] * conditional_variances[animal]
        fraction = 0.5 if parents[animal, 0] == parents[animal, 1] else 0.25
        for side in range(2):
            parent = parents[animal, side]
            if parent >= 0:
                precisions[parent] += fraction * contribution
    return conditional_variances


@kernel
def _append_ancestors(
    root: np.integer,
    parents: np.ndarray,
    marks: np.ndarray,
    mark: np.integer,
    stack: np.ndarray,
    order: np.ndarray,
    count: np.integer,
) -> np.integer:
    """Append `root` and its unmarked ancestors to `order[:count]`, parents first. Mark them, and return the count."""
    if marks[root] == mark:
        return count
    stack[0] = root
    depth = 1
    while depth:
        animal = stack[depth - 1]
        for side in range(2):
            parent = parents[animal, side]
            if parent >= 0 and marks[parent] != mark:
                stack[depth] = parent
                depth += 1
                break
        else:
            marks[animal] = mark
            order[count] = animal
            count += 1
            depth -= 1
    return count


@kernel
def _collect_contributions(column: np.ndarray, parents: np.ndarray, inbreeding: np.ndarray, order: np.ndarray) -> None:
    """Multiply `column` (animals,) by D (I - P)^-T in place, on the animals `order`, parents first."""
    for animal in order[::-1]:
        variance = 1.0
        for side in range(2):
            parent = parents[animal, side]
            if parent >= 0:
                column[parent] += 0.5 * column[animal]
                variance -= 0.25 * (1 + inbreeding[parent])
        column[animal] *= variance


@kernel
def _inherit_contributions(column: np.ndarray, parents: np.ndarray, order: np.ndarray) -> None:
    """Multiply `column` (animals,) by (I - P)^-1 in place, on the animals `order`, parents first."""
    for animal in order:
        for side in range(2):
            parent = parents[animal, side]
            if parent >= 0:
                column[animal] += 0.5 * column[parent]


@kernel
def compute_inbreeding(parents: np.ndarray, offspring: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the inbreeding coefficients, from one column of A per sire, on the ancestors of the sire and its mates.

    `offspring[offsets[sire]:offsets[sire + 1]]` are the animals with two known parents, of which `sire` is the first.
    """
    animal_count = len(parents)
    inbreeding = np.zeros(animal_count)
    column = np.zeros(animal_count)
    marks = np.full(animal_count, -1, np.int32)
    stack = np.empty(animal_count, np.int32)
    order = np.empty(animal_count, np.int32)
    for sire in np.flatnonzero(offsets[1:] > offsets[:-1]):
        family = offspring[offsets[sire] : offsets[sire + 1]]
        count = _append_ancestors(sire, parents, marks, sire, stack, order, np.int64(0))
        column[sire] = 1.0
        _collect_contributions(column, parents, inbreeding, order[:count])
        for child in family:
            count = _append_ancestors(np.int64(parents[child, 1]), parents, marks, sire, stack, order, count)
        _inherit_contributions(column, parents, order[:count])
        for child in family:
            inbreeding[child] = 0.5 * column[parents[child, 1]]
        for index in range(count):
            column[order[index]] = 0.0
    return inbreeding


@kernel
def propagate_information(
    parents: np.ndarray, variances: np.ndarray, own_precisions: np.ndarray, sweep_count: int
) -> np.ndarray:
    """Return each animal's approximate posterior variance, by Gaussian belief propagation, which ignores loops.

    `own_precisions` (animals,) is the information in each animal's own records, in units of 1 / the additive variance.
    """
    animal_count = len(parents)
    prior_variances = np.ones(animal_count)  # given everything but the animal's own and its descendants' records
    precisions = own_precisions.copy()  # from those records
    messages = np.zeros((animal_count, 2))  # the part of each parent's precision that comes from this animal
    parent_variances = np.zeros((animal_count, 2))  # without that part
    for sweep in range(sweep_count + 1):
        for animal in range(animal_count):
            for side in range(2):
                parent = parents[animal, side]
                if parent >= 0:
                    other_precision = max(precisions[parent] - messages[animal, side], 0.0)
                    parent_variances[animal, side] = 1 / (1 / prior_variances[parent] + other_precision)
            fraction = 0.5 if parents[animal, 0] == parents[animal, 1] else 0.25
            prior_variances[animal] = variances[animal] + fraction * (
                parent_variances[animal, 0] + parent_variances[animal, 1]
            )
        if sweep == sweep_count:
            break
        for animal in range(animal_count):
            precisions[animal] = own_precisions[animal]
        for animal in range(animal_count - 1, -1, -1):
            is_selfed = parents[animal, 0] == parents[animal, 1]
            for side in range(2):
                parent = parents[animal, side]
                if parent >= 0:
                    noise = variances[animal] + (0.0 if is_selfed else 0.25 * parent_variances[animal, 1 - side])
                    message = precisions[animal] / (1 + noise * precisions[animal])
                    messages[animal, side] = message if is_selfed else 0.25 * message
                    precisions[parent] += 0.5 * message if is_selfed else 0.25 * message
    return 1 / (1 / prior_variances + precisions)


@kernel
def add_scaled_columns(target: np.ndarray, factors: np.ndarray, source: np.ndarray) -> None:
    """Add `source` times `factors` (columns,) to `target`, without a temporary array."""
    for row in range(len(target)):
        for column in range(len(factors)):
            target[row, column] += factors[column] * source[row, column]
