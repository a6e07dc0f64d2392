"""The option that names variant annotations, and its routing to the predictors that use them."""

from collections.abc import Sequence

from ooc.errors import InputError
from ooc.options.declare import PathKind, declare_option, option_group
from ooc.options.groups import TableSource
from ooc.options.scoring import ExternalModelOptions, parse_tables
from ooc.options.sumstats import SHARED_SETTINGS


@option_group
class AnnotationOptions:
    """Models and validation"""

    annotations: TableSource | Sequence[TableSource] = declare_option(
        (),
        "tables of variants with 0/1 or numeric columns, or BED files of regions, for mixture and sumstats",
        parse_tables,
        metavar="FILE,FILE",
        path=PathKind.FILES,
        repeatable=True,
    )


@option_group
class AnnotatedModelOptions(ExternalModelOptions, AnnotationOptions):
    """Models and validation"""

    def list_setting_sections(self) -> set[str]:
        """Return the names under which the listed models find their settings."""
        base_names = (name.partition(".")[0] for name in self.model)
        return {SHARED_SETTINGS.get(name, name) for name in base_names}

    def __post_init__(self) -> None:
        """Copy `annotations` into the settings of each predictor in use that inherits `AnnotationOptions`."""
        super().__post_init__()
        if not parse_tables(self.annotations):
            return
        settings = dict(self.settings or {})
        model_names = self.list_setting_sections()
        may_use_any_model = not model_names or "models" in settings or getattr(self, "experiments", None)
        if may_use_any_model:
            model_names |= {"mixture", "sumstats"} if len(getattr(self, "sumstats", ())) else {"mixture"}
        predictor_names = sorted(model_names & {"mixture", "sumstats"})
        if not predictor_names:
            raise InputError(
                f"--annotations configures the models mixture and sumstats, but the models are {','.join(self.model)}. "
                "Add one, as in --model mixture,gblup,stack."
            )
        for name in predictor_names:
            settings[name] = {"annotations": self.annotations, **settings.get(name, {})}
        object.__setattr__(self, "settings", settings)
