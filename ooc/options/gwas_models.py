"""The routing of `--sumstats` to the predictors that use a GWAS."""

import dataclasses

from ooc.errors import InputError
from ooc.options.annotations import AnnotatedModelOptions
from ooc.options.declare import option_group
from ooc.options.sumstats import SumstatsOptions

GWAS_PREDICTORS = ("sumstats", "clump")


@option_group
class GwasModelOptions(SumstatsOptions, AnnotatedModelOptions):
    """Models and validation"""

    def __post_init__(self) -> None:
        """Copy the `SumstatsOptions` into the settings of each of the `GWAS_PREDICTORS` that may be used."""
        super().__post_init__()
        if not self.list_gwas_sources():
            return
        settings = dict(self.settings or {})
        model_names = self.list_setting_sections()
        if "models" in settings or getattr(self, "experiments", None):
            model_names |= {*GWAS_PREDICTORS}
        predictor_names = [name for name in GWAS_PREDICTORS if name in (model_names or {"sumstats"})]
        if not predictor_names:
            raise InputError(
                f"--sumstats configures the models sumstats and clump, but the models are {','.join(self.model)}. "
                "Add one, as in --model sumstats,gblup,stack."
            )
        values = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(SumstatsOptions)
            if getattr(self, field.name) != field.default
        }
        for name in predictor_names:
            settings[name] = values | dict(settings.get(name, {}))
        object.__setattr__(self, "settings", settings)
