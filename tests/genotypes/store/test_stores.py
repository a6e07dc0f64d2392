"""Test stores that are corrupt, of other format versions, or on S3."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import ooc
from tests.cohorts import simulate_cohort
from tests.engine.processes import OOC_COMMAND, ManagedProcess, assert_same_predictions, run_process

FIXTURES = Path(__file__).with_name("format-1")
SECRET = "not-a-real-secret"
MOTO_SERVER_SCRIPT = """
import threading
from moto.s3.exceptions import S3ClientError
from moto.s3.models import S3Backend
from moto.server import ThreadedMotoServer

class AccessDenied(S3ClientError):
    code = 403

def deny_in_one_bucket(method):
    def call(backend, bucket_name, *arguments, **keywords):
        if bucket_name == "no-delete":
            raise AccessDenied("AccessDenied", "Access Denied")
        return method(backend, bucket_name, *arguments, **keywords)
    return call

S3Backend.delete_object = deny_in_one_bucket(S3Backend.delete_object)
S3Backend.delete_objects = deny_in_one_bucket(S3Backend.delete_objects)
server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
server.start()
print(f"port {server.get_host_and_port()[1]} is ready", flush=True)
threading.Event().wait()
"""


def compute_copies(genotypes):
    return genotypes.to_dask().compute(scheduler="synchronous")


@pytest.fixture(scope="module")
def original_store(tmp_path_factory):
    store = tmp_path_factory.mktemp("original") / "store"
    ooc.convert(ooc.open(np.random.default_rng(0).integers(3, size=(5000, 20)).astype(float)), out=store)
    return store


@pytest.fixture
def store(original_store, tmp_path):
    return shutil.copytree(original_store, tmp_path / "store")


def swap_chunks(chunk):
    other_chunk = chunk.parents[1] / "0/0" if "calls" in chunk.parts else chunk.parents[2] / "ref/c/0"
    contents = chunk.read_bytes(), other_chunk.read_bytes()
    other_chunk.write_bytes(contents[0])
    chunk.write_bytes(contents[1])


CORRUPTIONS = {
    "missing": Path.unlink,
    "truncated": lambda chunk: chunk.write_bytes(chunk.read_bytes()[:-8]),
    "longer": lambda chunk: chunk.write_bytes(chunk.read_bytes() + b"\0"),
    "flipped": lambda chunk: chunk.write_bytes(bytes([chunk.read_bytes()[0] ^ 4]) + chunk.read_bytes()[1:]),
    "swapped": swap_chunks,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    ("key", "swapped_key"), [("calls/c/1/0", "calls/c/0/0"), ("variants/id/c/0", "variants/ref/c/0")]
)
def test_store_reader_names_a_corrupt_chunk(store, corruption, key, swapped_key):
    CORRUPTIONS[corruption](store / key)
    key_pattern = f"({key}|{swapped_key})" if corruption == "swapped" else key
    for job in [lambda: ooc.qc(store), lambda: ooc.info(store, verify=True)]:
        with pytest.raises(ooc.InputError, match=f"store is damaged: chunk {key_pattern} "):
            job()


def test_open_store_rejects_a_newer_format_version(store):
    manifest = json.loads((store / "zarr.json").read_text())
    manifest["attributes"]["version"] += 1
    (store / "zarr.json").write_text(json.dumps(manifest))
    with pytest.raises(ooc.InputError, match=rf"{store} has store format \d+, and this ooc reads up to"):
        ooc.open(store)


@pytest.mark.parametrize(("name", "dosage_step"), [("calls", 1), ("dosages", 1 / 4)])
def test_open_store_reads_format_version_1(name, dosage_step):
    """Never regenerate these fixtures: they represent the stores that users already have."""
    variant, sample = np.mgrid[:40, :5]
    expected = np.where(
        (variant + sample) % 7 == 0, np.nan, (variant * sample + variant) % (2 / dosage_step + 1) * dosage_step
    )
    genotypes = ooc.open(FIXTURES / f"{name}.zarr")
    np.testing.assert_array_equal(compute_copies(genotypes), expected)
    assert genotypes.samples.iloc[4].tolist() == ["f4", "i4", 1]
    assert genotypes.variants.iloc[39].tolist() == ["2", 4000, "rs39", "A", "G"]
    assert zarr.open_group(FIXTURES / f"{name}.zarr", mode="r")[name].shape[1] == 5


@pytest.mark.parametrize("url", [f"s3://key:{SECRET}@bucket/store", f"s3://bucket/store?token={SECRET}"])
def test_checksummed_store_rejects_url_credentials_without_echoing_them(original_store, url):
    for job in [lambda: ooc.open(url), lambda: ooc.convert(original_store, out=url)]:
        with pytest.raises(ooc.InputError, match="must hold no password") as error_info:
            job()
        assert SECRET not in str(error_info.value)


def test_url_outputs_are_limited_to_new_stores(original_store, tmp_path):
    for options in [{"out": "memory://results/qc"}, {"cache": "memory://cache"}]:
        with pytest.raises(ooc.InputError, match="must be on a disk"):
            ooc.qc(original_store, **options)
    with pytest.raises(ooc.InputError, match="cannot be opened"):
        ooc.open("no-such-scheme://store")
    url = (tmp_path / "by-url").as_uri()
    np.testing.assert_array_equal(
        compute_copies(ooc.convert(original_store, out=url).genotypes), compute_copies(ooc.open(original_store))
    )
    with pytest.raises(ooc.InputError, match="exists"):
        ooc.convert(original_store, out=url)


@pytest.fixture(scope="module")
def s3_env():
    """Start a mock S3 server with one bucket, and yield the environment variables that point to it."""
    env = {
        "AWS_ACCESS_KEY_ID": "not-a-real-key",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    with ManagedProcess(sys.executable, "-c", MOTO_SERVER_SCRIPT, env=env) as server:
        server.wait_for_output(" is ready")
        port = server.output_text.partition(" is ready")[0].split()[-1]
        env |= dict.fromkeys(["AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL"], f"http://127.0.0.1:{port}")
        run_python("import s3fs; s3fs.S3FileSystem().mkdir('bucket')", env)
        yield env


def run_python(code, env):
    return run_process(sys.executable, "-c", code, env=env)


@pytest.mark.slow
def test_store_on_s3_is_written_and_read_by_workers_without_leaking_credentials(s3_env, tmp_path):
    bed = simulate_cohort(200, 4200).write_bed(tmp_path / "c")
    url = "s3://bucket/store"
    worker_arguments = ["--set", "cluster.workers=1"]
    cv_arguments = [
        "--pheno",
        tmp_path / "c.pheno.tsv",
        "--trait",
        "y",
        "--model",
        "prs",
        "--folds",
        "3",
        "--save-every",
        "0",
    ]
    output_text = run_process(*OOC_COMMAND, "convert", bed, "--out", url, *worker_arguments, env=s3_env, cwd=tmp_path)
    output_text += run_process(
        *OOC_COMMAND, "cv", url, *cv_arguments, "--out", "remote", *worker_arguments, env=s3_env, cwd=tmp_path
    )
    run_process(*OOC_COMMAND, "cv", bed, *cv_arguments, "--out", "local", "--threads", "1", cwd=tmp_path)
    assert_same_predictions(tmp_path / "remote", tmp_path / "local")

    pickle_script = f"import ooc, pickle; open('{tmp_path}/task', 'wb').write(pickle.dumps(ooc.open('{url}').stripes))"
    run_python(f"{pickle_script}; import s3fs; s3fs.S3FileSystem().rm('bucket/store/calls/c/1/0')", s3_env)
    file_contents = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"not-a-real" in content for content in [output_text.encode(), *file_contents])
    assert f"{url} is damaged: chunk calls/c/1/0 is missing" in run_process(
        *OOC_COMMAND, "info", url, "--verify", env=s3_env, status=2
    )
    assert "Cannot write in s3://absent" in run_process(
        *OOC_COMMAND, "convert", bed, "--out", "s3://absent/store", env=s3_env, status=2
    )


@pytest.mark.slow
def test_convert_to_s3_succeeds_without_delete_object(s3_env, tmp_path):
    bed = simulate_cohort(100, 200).write_bed(tmp_path / "c")
    url = "s3://no-delete/store"
    run_python("import s3fs; s3fs.S3FileSystem().mkdir('no-delete')", s3_env)
    assert "were not deleted" in " ".join(
        run_process(*OOC_COMMAND, "convert", bed, "--out", url, env=s3_env, cwd=tmp_path).split()
    )
    assert "every chunk matches" in run_process(*OOC_COMMAND, "info", url, "--verify", env=s3_env, cwd=tmp_path)


@pytest.mark.parametrize("content", ["", "[]", '{"attributes": null}', '{"attributes": []}'])
def test_open_rejects_a_malformed_manifest(tmp_path, content):
    (tmp_path / "zarr.json").write_text(content)
    with pytest.raises(ooc.InputError, match="cannot be read"):
        ooc.open(tmp_path)
