"""Which objects of a real S3 server a version's address leads to."""

import secrets

import pytest

from epcache.config.settings import Settings
from epcache.hooks.bucket_files import allowed_key, bucket_files
from epcache_base.problems import Problem
from support.infrastructure import BUCKET


@pytest.mark.parametrize(
    ("uri", "code"),
    [
        ("s3://b/mlflow-private/m", "forbidden_origin"),
        ("s3://b2/mlflow/m", "forbidden_origin"),
        ("s3://whole.other/m", "forbidden_origin"),
        ("s3://whole@other/m", "forbidden_origin"),
        ("s3://b/MLflow/m", "forbidden_origin"),
        ("s3://b", "forbidden_origin"),
        ("s3://b/mlflow/../private", "unsafe_path"),
        ("s3://b/mlflow/..\\private", "unsafe_path"),
        ("s3://whole/../b/private", "unsafe_path"),
        ("s3://whole//m", "unsafe_path"),
    ],
)
def test_an_address_outside_the_prefixes_is_refused(uri, code):
    with pytest.raises(Problem) as raised:
        allowed_key(uri, ["s3://b/mlflow", "s3://whole"])
    assert raised.value.code == code


@pytest.fixture
def read(s3, monkeypatch):
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)
    top = secrets.token_hex(6)
    objects = {
        "in/m/": b"",
        "in/m/d/": b"",
        "in/m/d/a #%20é.onnx": b"a",
        "in/m/empty": b"",
        "in/m2/b": b"b",
        "out/c": b"c",
    }
    for key, content in objects.items():
        s3.client.put_object(Bucket=BUCKET, Key=f"{top}/{key}", Body=content)

    def contents(path, bucket=BUCKET, **settings):
        files = bucket_files(f"s3://{bucket}/{top}/in/{path}", [f"s3://{bucket}/{top}/in"], Settings(**settings))
        return {name: b"".join(file.chunks()) for name, file in files.items()}

    return contents


def test_a_folder_and_a_single_file(read):
    assert read("m") == read("m/") == {"d/a #%20é.onnx": b"a", "empty": b""}
    assert read("m/d/a #%20é.onnx") == {"a #%20é.onnx": b"a"}


def test_what_a_retry_would_not_mend_is_no_outage(read, monkeypatch):
    def code(*arguments, **keywords):
        with pytest.raises(Problem) as raised:
            read(*arguments, **keywords)
        return raised.value.code

    assert [code("absent"), code("m", bucket="absent"), code("%2e%2e/out/c")] == ["not_found"] * 3
    assert (code("m", max_upload_files=1), code("a\tb")) == ("too_large", "unsafe_path")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert code("m") == "upstream_refused"
