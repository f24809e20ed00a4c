"""A stand-in for the package `windowsml`, whose library needs WinRT. It lists real plugins, as its source would."""

import json

_PACKAGE = """
import enum, json, pathlib

HERE = pathlib.Path(__file__).parent
EpReadyState = enum.IntEnum("EpReadyState", {"Ready": 0, "NotReady": 1, "NotPresent": 2})
EpCertification = enum.IntEnum("EpCertification", {"Unknown": 0, "Certified": 1, "Uncertified": 2})
downloaded = []

class ExecutionProvider:
    def __init__(self, name, library, version="2.2450.47.0", state="NotReady", certification="Certified"):
        self.name, self.version, self._library, self.library_path = name, version, library, ""
        self.ready_state, self.certification = EpReadyState[state], EpCertification[certification]

    def ensure_ready(self):
        if not self._library:
            raise OSError("Access is denied")
        if self.ready_state == EpReadyState.NotPresent:
            downloaded.append(self.name)
        self.ready_state, self.library_path = EpReadyState.Ready, self._library

class EpCatalog:
    def __init__(self):
        self._providers = [ExecutionProvider(**each) for each in json.loads((HERE / "providers.json").read_text())]

    def find_all_providers(self):
        return self._providers
"""


def install(folder, *providers):
    """Write the package into `folder`, for PYTHONPATH."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "windowsml.py").write_text(_PACKAGE)
    (folder / "providers.json").write_text(json.dumps(providers))
    return folder
