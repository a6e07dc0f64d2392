"""The validation of model settings."""

import pytest

import ooc
from tests.gwas_cohorts import open_copies, simulate_copies


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("cluster", "as the keyword cluster=, not inside settings="),
        ("experiments", r"\[experiments\] is a top-level table of a study file"),
        ("clustr", "Did you mean 'cluster'"),
    ],
)
def test_model_catalog_says_where_a_table_that_is_no_model_belongs(tmp_path, section, message):
    genotypes = open_copies(simulate_copies(50, seed=0))
    pheno = genotypes.samples[["IID"]].assign(y=range(50))
    with pytest.raises(ooc.InputError, match=message):
        ooc.cross_validate(genotypes, pheno=pheno, trait="y", settings={section: {"workers": 2}}, cache=tmp_path)
