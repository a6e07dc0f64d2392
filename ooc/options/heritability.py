"""Options of REML."""

from ooc.options.declare import ChoiceParser, IntegerParser, declare_option, option_group

AUTO = "auto"
EXACT = "exact"
MATRIX_FREE = "matrix-free"


@option_group
class EstimationOptions:
    """Estimation"""

    method: str = declare_option(
        AUTO,
        f"{EXACT}, {MATRIX_FREE}, or {AUTO}: exact if the cohort is small",
        ChoiceParser(AUTO, EXACT, MATRIX_FREE),
        metavar="NAME",
    )
    probes: int | None = declare_option(
        None,
        "number of random probe vectors for matrix-free REML (default: enough for the target accuracy)",
        IntegerParser(1),
        metavar="N",
    )
