"""What --pedigree adds to a job's samples: the ungenotyped animals with records, their PCs, and families."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from ooc.errors import InputError
from ooc.formats.samples.id_lists import read_removal_list, read_sample_list
from ooc.formats.samples.pedigree_file import Pedigree, read_pedigree
from ooc.formats.samples.sample_ids import IS_GENOTYPED, find_indices, open_sample_table
from ooc.formats.text.cells import to_trimmed_strings
from ooc.genotypes.pedigree_samples import attach_pedigree, get_genotyped_mask, get_pedigree_source, has_pedigree
from ooc.genotypes.view import Genotypes
from ooc.options.commands import RemlOptions, TrainingOptions
from ooc.options.groups import TableSource
from ooc.phenotypes.design import PCS_TERM
from ooc.phenotypes.reading import PhenotypeData
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)


def _format_examples(ids: pa.Array) -> str:
    return ", ".join(repr(name[:60]) for name in ids[:3].to_pylist())


def _add_genotyped_founders(pedigree: Pedigree, genotypes: Genotypes) -> Pedigree:
    """Add the samples that `pedigree` lacks as founders. Raise InputError if IIDs repeat, or none is in it."""
    selected_ids = to_trimmed_strings(genotypes.samples["IID"])
    is_duplicate = find_indices(selected_ids, selected_ids) != np.arange(len(selected_ids))
    if is_duplicate.any():
        duplicate_id = selected_ids[int(is_duplicate.argmax())].as_py()
        raise InputError(
            f"Several samples of {genotypes.source.name} are called {duplicate_id!r}, "
            "but a pedigree names animals by IID alone. Give them distinct IIDs."
        )
    absent_ids = selected_ids.filter(pedigree.find_animals(selected_ids) < 0)
    if len(absent_ids) == len(selected_ids):
        raise InputError(
            f"{pedigree.name} has no animal in common with the genotypes. Its IDs begin "
            f"{_format_examples(pedigree.ids)}; those of the genotypes begin {_format_examples(selected_ids)}."
        )
    if len(absent_ids):
        logger.warning(
            f"{pedigree.name} lacks {len(absent_ids):,} of the {len(selected_ids):,} genotyped samples, such as "
            f"{_format_examples(absent_ids)}. Their parents are taken as unknown."
        )
    add_counts({"pedigree.genotyped_without_row": len(absent_ids)})
    return pedigree.add_founders(absent_ids)


def _list_ungenotyped(pheno: TableSource, pedigree: Pedigree, genotyped: pd.DataFrame) -> pd.DataFrame:
    """Return FID and IID of the animals with a row in `pheno` that are not among `genotyped`, in pedigree order."""
    is_ungenotyped = np.ones(len(pedigree), bool)
    is_ungenotyped[pedigree.find_animals(to_trimmed_strings(genotyped["IID"]))] = False
    candidate_ids = pedigree.ids.filter(is_ungenotyped)
    candidates = pd.DataFrame({"FID": "", "IID": candidate_ids.to_pandas()}, dtype="str")
    table, id_columns = open_sample_table(pheno, pd.concat([genotyped[["FID", "IID"]], candidates]), has_values=True)
    table.load_columns(id_columns.indices)
    row_indices = find_indices(candidate_ids, table.read_text(id_columns.iid_index))
    animals = candidates[row_indices >= 0].reset_index(drop=True)
    if id_columns.fid_index is not None and genotyped["FID"].ne("").any():
        animals["FID"] = table.read_text(id_columns.fid_index).take(row_indices[row_indices >= 0]).to_pandas()
    return animals


def _select_ungenotyped(
    animals: pd.DataFrame, genotyped: pd.DataFrame, options: TrainingOptions | RemlOptions
) -> pd.DataFrame:
    """Apply --keep and --remove to the ungenotyped `animals`. The lists may also name the `genotyped` samples."""
    samples = pd.concat([animals.assign(**{IS_GENOTYPED: False}), genotyped.assign(**{IS_GENOTYPED: True})])
    is_kept = np.ones(len(animals), bool)
    if options.keep is not None and len(animals):
        is_kept &= read_sample_list(options.keep, samples)[: len(animals)]
        if not is_kept.any():
            logger.warning(
                f"--keep lists none of the {len(animals):,} ungenotyped animals, so their records are unused"
            )
    if options.remove is not None and len(animals):
        is_kept &= ~read_removal_list(options.remove, samples)[: len(animals)]
    return animals[is_kept]


def add_pedigree_animals(genotypes: Genotypes, options: TrainingOptions | RemlOptions) -> Genotypes:
    """Attach --pedigree, if any, to `genotypes`, and append the ungenotyped animals that have a row in --pheno."""
    if options.pedigree is None or has_pedigree(genotypes):
        return genotypes
    if options.pheno is None:
        raise InputError("--pedigree needs the animals' records: give --pheno FILE.")
    pedigree = _add_genotyped_founders(read_pedigree(options.pedigree), genotypes)
    genotyped = genotypes.samples
    animals = _select_ungenotyped(_list_ungenotyped(options.pheno, pedigree, genotyped), genotyped, options)
    logger.info(f"{pedigree.name}: {len(animals):,} ungenotyped animals have a row in --pheno")
    add_counts({"pedigree.ungenotyped_with_row": len(animals)})
    animal_indices = pedigree.find_animals(
        to_trimmed_strings(pd.concat([genotypes.source.samples["IID"], animals["IID"]]))
    )
    return attach_pedigree(genotypes, pedigree, animal_indices, animals)


def find_full_sib_families(genotypes: Genotypes) -> np.ndarray:
    """Return a label for each sample, shared by those with the same known parents. A founder has its own."""
    source = get_pedigree_source(genotypes)
    animal_indices = source.animal_indices[genotypes.sample_indices]
    lower, higher = np.sort(source.pedigree.parents[animal_indices].astype(np.int64), axis=1).T
    keys = np.where(higher < 0, -1 - animal_indices, higher * (len(source.pedigree) + 1) + lower + 1)
    return np.unique(keys, return_inverse=True)[1]


def _impute_pcs(genotypes: Genotypes, genotyped_pcs: pd.DataFrame) -> pd.DataFrame:
    """Return the PCs of all samples. An ungenotyped one gets their expectation given its genotyped relatives'."""
    # Imported here to keep scipy.sparse out of the start-up of jobs without a pedigree.
    from ooc.stats.pedigree.additive import AdditiveRelationships, ConditionalRelationships, compute_inbreeding

    source = get_pedigree_source(genotypes)
    animal_indices = source.animal_indices[genotypes.sample_indices]
    is_genotyped = get_genotyped_mask(genotypes)
    values = np.full((genotypes.n_samples, genotyped_pcs.shape[1]), np.nan)
    values[is_genotyped] = genotyped_pcs.to_numpy(float)
    if not is_genotyped.all():
        is_known = ~np.isnan(values).any(axis=1)
        additive = AdditiveRelationships(source.pedigree.parents, compute_inbreeding(source.pedigree.parents))
        conditional = ConditionalRelationships(additive, animal_indices[is_known])
        means = values[is_known].mean(axis=0)
        predicted = conditional.predict_animals(values[is_known] - means)
        values[~is_genotyped] = means + predicted[animal_indices[~is_genotyped]]
    return pd.DataFrame(values, columns=genotyped_pcs.columns)


def restore_ungenotyped(
    genotypes: Genotypes, phenotypes: PhenotypeData, filtered_genotypes: Genotypes, filtered_phenotypes: PhenotypeData
) -> tuple[Genotypes, PhenotypeData]:
    """Return all samples of the input `genotypes` and `phenotypes`, with the variants and PCs of the filtered ones.

    A sample whose calls failed the filters keeps its records, as an ungenotyped animal.
    """
    source = get_pedigree_source(genotypes)
    is_genotyped = np.zeros(len(source.samples), bool)
    is_genotyped[filtered_genotypes.sample_indices] = True
    if failed_count := int(get_genotyped_mask(genotypes).sum()) - filtered_genotypes.n_samples:
        logger.info(f"{failed_count:,} samples that fail the filters stay in the analysis as ungenotyped animals")
    restored = replace(
        filtered_genotypes, source=replace(source, is_genotyped=is_genotyped), sample_indices=genotypes.sample_indices
    )
    if (pcs := filtered_phenotypes.terms.get(PCS_TERM)) is not None:
        phenotypes = phenotypes.add_term(PCS_TERM, _impute_pcs(restored, pcs))
    return restored, phenotypes
