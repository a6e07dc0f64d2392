"""Every predictor by name. Each is imported only when used."""

import pkgutil

from ooc.predictors.protocol import Predictor

PREDICTORS = {
    "prs": "ooc.predictors.prs.thresholding:Prs",
    "clump": "ooc.predictors.prs.clump:Clump",
    "gblup": "ooc.predictors.blup.gblup:Gblup",
    "ridge": "ooc.predictors.blup.ridge:Ridge",
    "rkhs": "ooc.predictors.blup.rkhs:Rkhs",
    "multitrait": "ooc.predictors.blup.multitrait:Multitrait",
    "lasso": "ooc.predictors.lasso.predictor:Lasso",
    "enet": "ooc.predictors.lasso.predictor:Enet",
    "mixture": "ooc.predictors.mixture.predictor:Mixture",
    "pedigree": "ooc.predictors.blup.pedigree:Pedigree",
    "grs": "ooc.predictors.prs.grs:Grs",
    "external": "ooc.predictors.prs.external:External",
    "sumstats": "ooc.predictors.sumstats.predictor:Sumstats",
    "sumstats_joint": "ooc.predictors.sumstats.joint:JointSumstats",
}
DEFAULT_MODELS = ("ancestry", "prs", "gblup", "mixture", "stack")


def load_predictor_class(name: str) -> type[Predictor]:
    return pkgutil.resolve_name(PREDICTORS[name])
