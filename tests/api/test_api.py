"""The Python API's HTML display, help text, exported types and atomic writes."""

import dataclasses
import inspect
import pydoc
import re
import resource
import subprocess
import sys
import typing

import pytest

import ooc
from ooc.cli.commands import COMMANDS
from ooc.engine.disk import write_file_atomically
from tests.cohorts import simulate_cohort


def test_repr_html_escapes_trait_names():
    dense = simulate_cohort(80, 200)
    trait_name = "<b>height</b>"
    genotypes = dense.open()
    options = {"pheno": dense.table.assign(**{trait_name: dense.table["y"]}), "trait": [trait_name]}
    model = ooc.fit(genotypes, model="prs", pcs=0, folds=3, **options)
    for result in [
        ooc.gwas(genotypes, pcs=0, **options),
        ooc.cross_validate(genotypes, model="prs", pcs=0, folds=3, **options),
        ooc.predict(model, genotypes),
    ]:
        assert "&lt;b&gt;height" in result._repr_html_() and "<b>" not in result._repr_html_()


@pytest.mark.parametrize("name", sorted(COMMANDS))
def test_help_describes_every_parameter(name):
    function = getattr(ooc, COMMANDS[name].function_name)
    parameters = inspect.signature(function).parameters
    assert {field.name for field in dataclasses.fields(COMMANDS[name].options_class)} <= parameters.keys()
    for parameter in parameters:
        assert re.search(rf"^{parameter}( : .*)?\n    \S", function.__doc__, re.MULTILINE), parameter
    assert "Parameters" in pydoc.render_doc(function)


@pytest.mark.parametrize("name", sorted(COMMANDS))
def test_result_types_are_exported(name):
    annotation = inspect.signature(getattr(ooc, COMMANDS[name].function_name)).return_annotation
    for result_type in typing.get_args(annotation) or [annotation]:
        assert getattr(ooc, result_type.__name__) is result_type


@pytest.mark.slow
def test_type_checker_catches_misspelled_names(tmp_path):
    valid_lines = ["import ooc", "result: ooc.PredictResult = ooc.predict('m', 'g', threads=1)"]
    invalid_lines = [
        "ooc.predict('m', 'g', thread=1)",
        "ooc.cross_validate('g', traits='y')",
        "ooc.typo",
        "ooc.run('study.toml', thread=1)",
        "ooc.open('g').typo",
    ]
    script = tmp_path / "script.py"
    script.write_text("\n".join(valid_lines + invalid_lines))
    output = subprocess.run([sys.executable, "-m", "mypy", script], capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in output.splitlines() if "error:" in line] == ["3", "4", "5", "6", "7"]


@pytest.mark.parametrize("method", ["save", "export"])
def test_model_write_preserves_the_existing_file_on_failure(tmp_path, method):
    dense = simulate_cohort(80, 200)
    path = tmp_path / "height"
    write_model = getattr(ooc.fit(dense.open(), pheno=dense.table, trait="y", model="gblup", pcs=0), method)
    write_model(path)
    path.chmod(0o600)
    write_model(path)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(ooc.InputError, match="directory is missing"):
        write_model(tmp_path / "nowhere/height")
    expected_contents = {file: file.read_bytes() for file in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_model(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == expected_contents


def test_write_file_atomically_writes_to_a_descriptor_path_directly(tmp_path):
    with (tmp_path / "log").open("w") as log_file:
        descriptor_path = f"/dev/fd/{log_file.fileno()}"
        with write_file_atomically(descriptor_path) as actual_path:
            assert str(actual_path) == descriptor_path
