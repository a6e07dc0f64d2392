"""The files that `fit` writes under the name given by --out."""

import pandas as pd

from ooc.formats.writers.tsv import write_table
from ooc.models.model import Model
from ooc.models.private_file import PRIVATE_SUFFIX
from ooc.pipeline.outputs import OutputFiles
from ooc.run_record import get_job_record, get_logger

logger = get_logger(__name__)

_INCLUSION_SUFFIX = ".inclusion.tsv"
_ENRICHMENTS_SUFFIX = ".enrichments.tsv"
OUTPUT_SUFFIXES = ("", PRIVATE_SUFFIX, _INCLUSION_SUFFIX, _ENRICHMENTS_SUFFIX)


def stage_model_files(model: Model, outputs: OutputFiles) -> None:
    """Write `model` and the files that go with it, and discard those of an earlier model."""
    for suffix in OUTPUT_SUFFIXES:
        outputs.discard_file(suffix)
    if model.has_private_file:
        private_path = outputs.stage_file(PRIVATE_SUFFIX, is_private=True)
        logger.info(
            f"{private_path.name} refines the reliabilities, and describes individual training samples. "
            "Share the model without it."
        )
    model.save(outputs.stage_file("", is_private=model.is_private))
    if model.has_posterior:
        write_table(model.iterate_inclusion_tables(), outputs.stage_file(_INCLUSION_SUFFIX))
    if rows := get_job_record().table_rows.get("enrichments"):
        write_table(pd.DataFrame(rows).drop_duplicates(), outputs.stage_file(_ENRICHMENTS_SUFFIX))
