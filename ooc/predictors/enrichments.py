"""The report of the enrichments that a predictor learned for the variant annotations."""

from collections.abc import Sequence

import numpy as np

from ooc.run_record import add_table_rows, get_logger
from ooc.stats.gibbs.prior import Enrichments

logger = get_logger(__name__)

_MAX_LOGGED_ANNOTATIONS = 10


def report_enrichments(model: str, trait: str, names: Sequence[str], estimates: Sequence[Enrichments]) -> None:
    """Log the enrichments of the annotations `names`, and add them to the job's table `enrichments`.

    `estimates` has one entry for each training set. They are averaged on the log scale.
    """
    if not names:
        return
    log_odds_ratios, standard_errors = np.mean(estimates, axis=0)
    rows = [
        {
            "trait": trait,
            "model": model,
            "annotation": name,
            "enrichment": float(np.exp(log_odds_ratio.clip(-700, 700))),
            "log_enrichment": float(log_odds_ratio),
            "log_enrichment_se": float(standard_error) if np.isfinite(standard_error) else np.nan,
        }
        for name, log_odds_ratio, standard_error in zip(names, log_odds_ratios, standard_errors, strict=True)
    ]
    add_table_rows("enrichments", rows)
    strongest = np.argsort(-np.abs(log_odds_ratios) / standard_errors, kind="stable")[:_MAX_LOGGED_ANNOTATIONS]
    descriptions = ", ".join(f"{names[index]} {rows[index]['enrichment']:.3g}" for index in strongest)
    logger.info("%s, %s: enrichment in the odds of an effect: %s", trait, model, descriptions)
