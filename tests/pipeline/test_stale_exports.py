"""Exports of a model that a refit has replaced."""

import pytest

from ooc.pipeline.stale_exports import update_exports
from ooc.run_record import add_input_paths, record_run


@pytest.fixture
def export_path(tmp_path):
    path = tmp_path / "weights.txt"
    path.write_text("first")
    update_exports(tmp_path, "digest 1", path)
    return path


def test_update_exports_renames_a_stale_export_without_replacing_a_file(tmp_path, export_path):
    (tmp_path / "weights.txt.stale").write_text("older")
    update_exports(tmp_path, "digest 2", None)
    assert not export_path.exists()
    assert (tmp_path / "weights.txt.stale").read_text() == "older"
    assert (tmp_path / "weights.txt.stale.stale").read_text() == "first"


def test_update_exports_keeps_an_export_until_the_weights_change(tmp_path, export_path):
    update_exports(tmp_path, "digest 1", None)
    assert export_path.exists()
    update_exports(tmp_path, "digest 2", None)
    assert not export_path.exists()


def test_update_exports_keeps_an_edited_export(tmp_path, export_path):
    export_path.write_text("edited")
    update_exports(tmp_path, "digest 2", None)
    assert export_path.read_text() == "edited"


def test_update_exports_keeps_an_input(tmp_path, export_path):
    with record_run():
        add_input_paths([export_path])
        update_exports(tmp_path, "digest 2", None)
    assert export_path.exists()


def test_update_exports_keeps_the_export_of_each_trait_in_a_loop(tmp_path, export_path):
    second_path = tmp_path / "second.txt"
    second_path.write_text("second")
    update_exports(tmp_path, "digest 2", second_path)
    assert export_path.read_text() == "first"
    assert second_path.read_text() == "second"
