"""Where a bucket's credentials come from, and where object stores differ."""

import contextlib
import json
import os
import select
import socket
import sys
from unittest import mock

import pytest

from epcache.store.blobs.buckets import Bucket, put_stream
from epcache.store.blobs.object_store import ObjectBlobs
from epcache_base.problems import Problem
from support.infrastructure import BUCKET, SECRET_KEY, MinIO

KEYS = f"aws_access_key_id = test\naws_secret_access_key = {SECRET_KEY}\n"
DIGEST = "ab" * 32


@pytest.fixture(autouse=True)
def metadata_service(tmp_path):
    """A listener in its place, which nothing may call. The home folder and the variables are the test's own."""
    with socket.create_server(("127.0.0.1", 0)) as listener, mock.patch.dict(os.environ, HOME=str(tmp_path)):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(AWS_EC2_METADATA_SERVICE_ENDPOINT=url, AWS_METADATA_ENDPOINT=url, AWS_ENDPOINT_URL_STS=url)
        (tmp_path / ".aws").mkdir()
        yield
        assert select.select([listener], [], [], 0)[0] == []


@pytest.mark.parametrize(
    ("profile", "config", "credentials"),
    [
        ("", "[default]\nendpoint_url = {url}\ndefaults_mode = auto\n", f"[default]\n{KEYS}"),
        ("work", f"[profile work]\n{KEYS}services = own\n[services own]\ns3 =\n  endpoint_url = {{url}}\n", ""),
        ("work", "[profile work]\nendpoint_url = {url}\ncredential_process = {python} {script}\n", ""),
    ],
    ids=["default", "named", "process"],
)
def test_a_profile_gives_keys_region_and_endpoint(fleet, tmp_path, profile, config, credentials):
    keys = json.dumps({"Version": 1, "AccessKeyId": "test", "SecretAccessKey": SECRET_KEY})
    (script := tmp_path / "keys.py").write_text(f"print({keys!r})")
    config = config.replace("]\n", "]\nregion = eu-north-1\n", 1)
    (tmp_path / ".aws/config").write_text(config.format(url=fleet.s3.url, python=sys.executable, script=script))
    (tmp_path / ".aws/credentials").write_text(credentials)
    os.environ.update({"AWS_PROFILE": profile} if profile else {})
    blobs = ObjectBlobs(fleet.settings["store_url"], instance_credentials=False)
    address = blobs.address("default", DIGEST, 60)
    assert address.startswith(fleet.s3.url)  # before anything is sent
    assert "eu-north-1" in address

    put_stream(Bucket(fleet.settings["store_url"], instance_credentials=False), "m.onnx", [b"model"], 5)
    assert fleet.s3.read(f"{fleet.prefix}/m.onnx") == b"model"
    assert blobs.abort_unfinished(lambda *_: False)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("[profile work]\nregion = eu-north-1\n", "no credentials"),
        ("[profile other]\n", "(work) could not be found"),
        ("[profile work]\nrole_arn = arn:aws:iam::1:role/r\ncredential_source = Ec2InstanceMetadata\n", "instance_cre"),
        ("[profile work]\ncredential_process = false\n", "custom-process"),
        ("work", "Unable to parse"),
    ],
    ids=["no keys", "missing", "role", "process", "malformed"],
)
def test_a_profile_without_keys_is_explained_and_the_metadata_service_is_not_asked(tmp_path, config, named):
    (tmp_path / ".aws/config").write_text(config)
    os.environ["AWS_PROFILE"] = "work"
    with pytest.raises(Problem) as raised:
        Bucket("s3://bucket", instance_credentials=False)
    assert (raised.value.code, named in raised.value.detail) == ("invalid_settings", True), raised.value.detail


def test_an_azure_sas_key_gives_no_address_so_downloads_are_streamed():
    os.environ.update(AZURE_STORAGE_ACCOUNT_NAME="test", AZURE_STORAGE_SAS_KEY="sv=2022-11-02&sig=c2ln")
    os.environ.update(AZURE_STORAGE_ENDPOINT=os.environ["AWS_METADATA_ENDPOINT"], AZURE_ALLOW_HTTP="true")
    assert ObjectBlobs("az://container/prefix", instance_credentials=False).address("default", DIGEST, 60) is None


def test_minios_unfinished_uploads_are_aborted_but_not_those_in_use_or_of_others(tmp_path):
    with contextlib.closing(MinIO(tmp_path)) as minio:
        os.environ.update(minio.variables)
        keys = [f"{prefix}/blobs/{namespace}/ab/{DIGEST}" for prefix, namespace in (("a", "x"), ("a", "y"), ("b", "x"))]
        for key in keys:
            minio.client.create_multipart_upload(Bucket=BUCKET, Key=key)
        blobs = ObjectBlobs(f"s3://{BUCKET}/a", instance_credentials=False)
        assert not blobs.abort_unfinished(lambda namespace, digest: (namespace, digest) == ("y", DIGEST))
        left = minio.client.list_multipart_uploads(Bucket=BUCKET)["Uploads"]
        assert sorted(each["Key"] for each in left) == keys[1:]
