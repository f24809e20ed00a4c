import pytest

from epcache.config.settings import load_settings
from epcache_base.problems import Problem
from support import models


def test_flags_win_over_variables_and_variables_over_the_file(tmp_path, monkeypatch):
    text = 'port = 1\r\njobs = 1\r\nhost = "::1"\r\ndata_dir = "here"\r\nmax_upload_size = "2 GiB"\r\n'
    config = models.saved(text.encode("utf-8-sig"), tmp_path / "epcache.toml")
    monkeypatch.setenv("EPCACHE_PORT", "2")
    monkeypatch.setenv("EPCACHE_JOBS", "2")
    settings = load_settings(config, port=3, host=None)
    assert (settings.port, settings.jobs, settings.host) == (3, 2, "::1")
    assert (settings.data_dir, settings.max_upload_size) == (tmp_path / "here", 2 << 30)
    assert load_settings(None).host == "127.0.0.1"
    monkeypatch.setenv("EPCACHE_PORT", "tcp://10.0.0.1:80")
    assert load_settings(config).port == 1


@pytest.mark.parametrize(
    ("text", "variables", "named"),
    [
        ("prot = 1", {}, "prot: there is no such field"),
        ("port =\xa01", {}, "xa0.*line 1"),
        ('data_dir = ""', {}, "data_dir is empty"),
        ('max_upload_size = "lots"', {}, "max_upload_size"),
        ('[targets.t]\nprovider = "EP"', {}, "either library or package"),
        ("", {"EPCACHE_JOBS": "-1"}, "jobs"),
        ("", {"EPCACHE_ALLOWED_HOSTS": "a,b"}, "JSON"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, monkeypatch, text, variables, named):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Problem, match=named):
        load_settings(models.saved(text.encode(), tmp_path / "epcache.toml"))
