"""The command `simulate`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ooc.engine.events import track_stage
from ooc.formats.genotypes.bed import MAGIC
from ooc.formats.writers.tsv import write_table
from ooc.genotypes.store.conversion import check_destination, save_genotypes
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.kernels.encoding.bits import LOW_BITS, transpose_to_variant_rows
from ooc.options.commands import SimulateOptions
from ooc.pipeline.outputs import open_output_prefix, sanitize_file_name
from ooc.pipeline.standalone_job import define_standalone_job
from ooc.simulate.cohort import SimulatedCohort, generate_cohort


def _encode_bed_rows(block: Block) -> np.ndarray:
    """Return the calls of `block` as .bed rows: uint8 (variants, ceil(samples / 4)), with zero padding bits."""
    rows = transpose_to_variant_rows(block.data)[: block.n_variants]
    rows ^= ~LOW_BITS
    rows ^= (rows >> np.uint64(1)) & LOW_BITS  # 0, 1, 2 and missing become .bed's 3, 2, 0 and 1
    packed = rows.view(np.uint8)[:, : -(-block.n_samples // 4)].copy()
    packed[:, -1] &= 255 >> (2 * (-block.n_samples % 4))
    return packed


def _write_plink(genotypes: Genotypes, get_path: Callable[[str], Path]) -> None:
    """Write .bed, .bim and .fam files. `get_path` maps each suffix to its path."""
    stripes = genotypes.stripes
    with track_stage("Writing"), get_path(".bed").open("wb") as bed_file:
        bed_file.write(MAGIC)
        stripe_bytes = stripes.reader.stripe_length * genotypes.n_samples
        for stripe_slice in genotypes.get_memory_budget().split_into_batches(len(stripes), stripe_bytes):
            variant_slice = slice(stripes.offsets[stripe_slice.start], stripes.offsets[stripe_slice.stop])
            for rows in genotypes.select(variants=variant_slice).map_stripes(_encode_bed_rows):
                bed_file.write(rows.data)
    variants = genotypes.variants.assign(cm=0)
    write_table(variants[["chrom", "id", "cm", "pos", "alt", "ref"]], get_path(".bim"), header=False)
    samples = genotypes.samples.assign(father=0, mother=0, trait=-9)
    write_table(samples[["FID", "IID", "father", "mother", "sex", "trait"]], get_path(".fam"), header=False)


@define_standalone_job(SimulateOptions)
def simulate_cohort(options: SimulateOptions) -> SimulatedCohort:
    """Simulate genotypes and traits. With `out`, write them, the true effects and an external study's weights."""
    is_bed_format = options.format == "bed"
    store_location = f"{options.out}.zarr"
    suffixes = [".pheno.tsv", ".effects.tsv"]
    if is_bed_format:
        suffixes += [".bed", ".bim", ".fam"]
    with open_output_prefix("simulate", options.out, suffixes) as outputs:
        if outputs and not is_bed_format:
            check_destination(store_location)
        cohort = generate_cohort(options, options.seed)
        if outputs:
            write_table(cohort.table, outputs.stage_file(".pheno.tsv"))
            write_table(cohort.effects, outputs.stage_file(".effects.tsv"))
            for trait, weights in cohort.external_weights.items():
                write_table(weights, outputs.stage_file(f".{sanitize_file_name(trait)}.weights.tsv"))
            if is_bed_format:
                _write_plink(cohort.genotypes, outputs.stage_file)
            else:
                save_genotypes(cohort.genotypes, store_location)
    return cohort
