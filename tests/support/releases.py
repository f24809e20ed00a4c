"""The release of store format 2, to run beside this one.

Its fixture is `git archive 524916f ep_context service/epcache client/epcache_client | xz -9e`.
"""

import os
import subprocess
from pathlib import Path

FIXTURE = Path(__file__).parents[1] / "fixtures" / "release-2.tar.xz"


def unpack(folder):
    """Returns the settings under which a process is that release."""
    subprocess.run(["tar", "xf", FIXTURE], cwd=folder, check=True)
    paths = [folder, folder / "service", folder / "client", os.environ["PYTHONPATH"]]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths))}
