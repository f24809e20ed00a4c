"""Hooks' settings, and the names that they give."""

import pytest

from epcache.config.hooks import read_secret
from epcache.config.settings import load_settings
from epcache.hooks.names import model_name
from epcache.hooks.oci import OciRegistry
from epcache_base.problems import Problem
from epcache_client.protocol.names import is_reference

HOOK = """
[hooks.h]
kind = "oci"
url = "http://127.0.0.1:1"
secret = { file = "secret" }
rules = [{ match = "a*" }]
"""


def load(folder, text):
    (folder / "epcache.toml").write_text(text)
    return load_settings(folder / "epcache.toml")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"oci"', '"git"', "mlflow"),
        ("http://", "ftp://", "http or https"),
        ("http://", "http://me:hidden@", "no user or password"),
        ("127.0.0.1:1", "127.0.0.1:1/files ", "space"),
        ("127.0.0.1:1", r"127.0.0.1\u200b:1", "invisible"),
        ('"a*"', '""', "match"),
        ("rules", 'username = ""\npassword = "hidden"\nrules', "username"),
        ('"a*" }', '"a*", name = "one" }', "several models"),
        ('"a*" }', '"a*", name = "a b/{name}" }', "letters"),
        ('"a*" }', '"a*", target = "x" }', "write targets"),
        ('"a*" }', '"a*", embed = true }', "no such field"),
        ('"a*" }', '"a*", verify = "load", require = "outputs" }', "cannot be met"),
        ('"a*" }', '"a*", include = "enc*" }', "include needs bundle = true"),
        ('"a*" }', '"a*", bundle = true, model = "m.onnx" }', "by include"),
        ("rules", 'origins = ["http://*"]\nrules', "origin"),
        ("rules", 'artifact_prefixes = ["s3://b/a"]\nrules', "only an mlflow hook"),
        ('"oci"', '"mlflow"\nartifact_prefixes = ["s3://"]', "s3://BUCKET"),
        ('"oci"', '"mlflow"\nartifact_prefixes = ["s3://b/team-*"]', "no pattern"),
        ("rules", 'password = "hidden"\nrules', "username"),
        ('file = "secret"', 'value = "hidden"', "secret"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(tmp_path, old, new, said):
    with pytest.raises(Problem, match=said) as raised:
        load(tmp_path, HOOK.replace(old, new))
    assert raised.value.code == "invalid_settings"
    assert "hidden" not in raised.value.detail


def test_a_secret_file_is_read_at_each_use(tmp_path):
    secret = load(tmp_path, HOOK).hooks["h"].secret
    with pytest.raises(Problem, match="cannot be read"):
        read_secret(secret)
    for text in ("old", "new"):
        (tmp_path / "secret").write_text(f"{text}\n")
        assert read_secret(secret) == text
    (tmp_path / "secret").write_text("\n")
    with pytest.raises(Problem, match="empty"):
        read_secret(secret)


@pytest.mark.parametrize("secret", ["word", "Bearer word"])
def test_an_oci_secret_may_be_the_whole_header(secret):
    assert OciRegistry.events(secret, {"authorization": "Bearer word"}, b"{}") == []
    for wrong in ("Bearer other", "Bearer ", ""):
        with pytest.raises(Problem, match="Authorization"):
            OciRegistry.events(secret, {"authorization": wrong}, b"{}")


def test_no_two_names_collide():
    plain = ["my-model", "team/model_1.0"]
    odd = ["my model", "my  model", "my+model", "_model", "模型", "a//b", "x" * 200, model_name("{name}", "my model")]
    names = [model_name("{name}", each) for each in plain + odd]
    assert names[:2] == plain
    assert len(set(names)) == len(names)
    assert all(map(is_reference, names))
