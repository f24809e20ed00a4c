"""A vendor is one folder of the client, and the console learns of it from the API."""

import itertools
import re
from pathlib import Path

from ep_context.compile.backends.qnn import socs
from epcache_client.vendors.qnn import vendor

ROOT = Path(__file__).parents[2]
VENDOR = re.compile(r"openvino|intel\b|onednn|qnn|qualcomm|snapdragon|hexagon|\bhtp", re.IGNORECASE)
# These describe what a server or a user may say, and act on none of it.
DESCRIPTIONS = {"protocol/reports.py", "protocol/models.py", "cli/main.py"}


def test_no_other_file_names_a_vendor():
    client = ROOT / "client" / "epcache_client"
    files = [each for each in client.rglob("*.py") if "vendors" not in each.relative_to(client).parts]
    files += (ROOT / "service" / "epcache" / "console").glob("*.js")
    naming = {f"{each.parent.name}/{each.name}" for each in files if VENDOR.search(each.read_text())}
    assert naming == DESCRIPTIONS


def test_the_client_and_the_server_agree_on_qnns_generations():
    assert {str(arch): str(soc.number) for arch, soc in socs.GENERATIONS.items()} == vendor._SOCS
    for built, own in itertools.product(socs.GENERATIONS, repeat=2):
        distance = vendor.Qnn().distance(socs.hardware_options(socs.GENERATIONS[built].number), {"isa": f"v{own}"})
        assert (distance is not None) == socs.runs_on(built, own), (built, own)
