"""What programs may rely on. A name leaves these lists only with an upgrade step in CHANGELOG.md."""

import ast
import inspect
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import typer

import ep_context
import epcache
import epcache_base
import epcache_client
from epcache.cli.app import app
from epcache_client.cli.main import parser
from support import models
from support.servers import ok

LIBRARY = {
    "ContextGraph": "skeleton | add_node attach detach into_stream size_of skeleton to_proto",
    "ContextNode": "name inputs outputs attributes | attributes",
    "ModelError": "code detail | ",
    "ModelStream": "parts | into_parts size write_to",
    "Payload": "path offset size | chunks move moved offset path read size",
    "embed": "model output | ",
    "extract": "model output | ",
    "inspect_model": "path | ",
    "read_graph": "path max_graph_bytes | ",
}
CLIENT = {
    "session": "model server target dims cache_dir token shapes precision options verify tolerance calibration "
    "strict wait refresh timeout max_cache_bytes configure more",
    "bundle": "model server target dims cache_dir token calibration "
    "strict wait refresh timeout max_cache_bytes options",
    "install_providers": "",
    "open_model": "model configure",
    "register_provider": "name library",
    "this_machine": "",
    "Problem": "code detail extra",
    "Client": "server token patience progress machine_id",
}
CLIENT_METHODS = (
    "alias_history(alias) artifacts() build(order files) build_bundle(request files) build_for_fleet(reference) "
    "bundle(key) bundles() cancel(job_id) check(key) "
    "check_bundle(key) check_copy(key digests) close() compile(model samples calibration reference options) "
    "compile_bundle(folder samples calibration options) configure_model(name build_for_fleet) "
    "delete(key) delete_bundle(key) delete_model(reference) deliveries() "
    "disproofs(key) download(file offset) fleet(name) "
    "job(job_id) jobs(status) log(job_id) manifest(key) model(reference) "
    "models(name) pin(key pinned) pin_bundle(key pinned) ping(timeout) point(alias version terms) "
    "publish(reference publication files) "
    "push(model reference samples calibration fields) reinstate(key every) report(report) "
    "request(wish files) resolve(wish files) "
    "retry(delivery_id) save(answer folder) save_quantized(result folder) "
    "submit(order files) submit_bundle(request files) "
    "targets(toolchain) wait(job_id) wait_for_bundle(reply) workers()"
)
WIRE_TYPES = "BatchRequest Build CompileResult Device Job Machine ModelVersion Publication Resolved "
WIRE_TYPES += "BundleRequest BundleResult ResolveRequest"
SAMPLES = "--self-test-samples --no-self-test-samples"
QUANTISING = "--quantize --max-error --calibration"
CHAT = "--prompt-window --context-length --attention"
SPEC = f"--buckets {CHAT} "
SPEC += f"--toolchain --dim --shape --range --fix --precision --option --cpu --memory-budget {SAMPLES} {QUANTISING}"
PROOF = (
    "--verify --require --require-device --tolerance --allow-cpu --no-allow-cpu --allow-unproven --no-allow-unproven"
)
FOLDER = "--include --exclude --omit --keep-failed --share-weights --no-share-weights"
OPTIONS = f"--target {SPEC} {PROOF} {FOLDER} --name --embed --force --save-quantized"
SLIM = f"-h --help -o --output --server --json {OPTIONS}"
SLIM_COMMANDS = {"compile": f"{SLIM} --samples", "pull": f"{SLIM} --no-require-device"}
SLIM_COMMANDS["sidecar"] = (
    f"-h --help -o --output --server --json {PROOF} {FOLDER} --models --once --strict --interval --host --port "
    "--target --dim --shape --buckets --range --fix --precision --option --cpu --memory-budget --embed "
    f"--no-require-device {SAMPLES} {QUANTISING} {CHAT}"
)
EXPORT = (
    f"--target {SPEC.replace('--calibration', '')} {PROOF} {FOLDER} --embed --force --no-require-device --no-source"
)
SLIM_COMMANDS["export"] = f"-h --help -o --output --server --json {EXPORT}"
SLIM_COMMANDS["agent"] = "-h --help --server --target --provider --name --memory --timeout --work-dir"
PLACE = "--config --data-dir --server --json"
COMMANDS = {
    "serve": "--config --data-dir --host --jobs --open --port",
    "worker": "--config --data-dir --jobs --memory --target",
    "gc": "--config --data-dir --dry-run --json",
    "fsck": "--adopt-store --config --data-dir --dry-run --json",
    "doctor": "--config --data-dir --json --target --toolchain",
    "artifact list": PLACE,
    "artifact disproofs": PLACE,
    "artifact reinstate": f"{PLACE} --every",
    **dict.fromkeys(["artifact pin", "artifact unpin", "artifact delete"], "--config --data-dir --server"),
    "bundle list": PLACE,
    **dict.fromkeys(["bundle pin", "bundle unpin", "bundle delete"], "--config --data-dir --server"),
    "explain": PLACE,
    "token create": "--config --data-dir --json --scope --namespace --expires",
    "token list": "--config --data-dir --json",
    "token revoke": "--config --data-dir --withdraw",
    "compile": f"{PLACE} {OPTIONS} --output -o --samples --model --reference",
    "matrix": f"{PLACE} --output -o --package --force --locked --lock-file",
    "targets": f"{PLACE} --toolchain",
    "model push": f"{PLACE} {SPEC} {PROOF} {FOLDER} --alias --samples --device-source "
    "--publisher --license --license-uri",
    "model alias": f"{PLACE} --percent --force --max-failures --min-machines",
    **dict.fromkeys(["fleet", "model build", "model history", "model list"], PLACE),
    "model set": "--config --data-dir --server --build-for-fleet --no-build-for-fleet",
    "deliveries": "--retry --limit --server --json",
    "model delete": "--config --data-dir --server",
    "pull": f"{PLACE} {OPTIONS} --output -o --no-require-device",
    "sidecar": f"{PLACE} {PROOF} --output -o --models --once --strict --interval --host --port --target --dim --shape "
    f"--range --fix --precision --option --cpu --memory-budget --embed {FOLDER} --no-require-device {SAMPLES} "
    f"{QUANTISING} {CHAT} --buckets",
    "export": f"{PLACE} {EXPORT} --output -o",
    "embed": "--output -o --json",
    "extract": "--output -o --json",
    "inspect": "--json",
    "toolchain add": "--config --data-dir --json --platform",
    "toolchain list": "--config --data-dir --json",
    "toolchain remove": "--config --data-dir",
}
ROUTES = {
    "/healthz": "get",
    "/readyz": "get",
    "/v1/targets": "get",
    "/v1/vendors": "get",
    "/v1/compile": "post",
    "/v1/builds": "post",
    "/v1/matrix": "post",
    "/v1/bundles": "get post",
    "/v1/bundles/{key}": "delete get",
    "/v1/bundles/{key}/pin": "delete put",
    "/v1/bundles/{key}/check": "post",
    "/v1/bundles/{key}/tar": "get head",
    "/v1/bundles/{key}/files/{path}": "get head",
    "/v1/overview": "get",
    "/v1/uploads": "post",
    "/v1/uploads/{sha256}": "get head post put",
    "/v1/resolve": "post",
    "/v1/grid": "post",
    "/v1/models": "get",
    "/v1/models/{reference}": "delete get put",
    "/v1/aliases/{reference}": "get put",
    "/v1/catalogs/windows-ml": "get",
    "/v1/reports": "post",
    "/v1/fleet": "get",
    "/v1/fleet/builds/{reference}": "post",
    "/v1/fleet/settings/{name}": "get put",
    "/v1/sources/{sha256}": "get",
    "/v1/hooks/{hook}": "post",
    "/v1/deliveries": "get",
    "/v1/deliveries/{delivery_id}/retry": "post",
    "/v1/jobs": "get",
    "/v1/jobs/{job_id}": "get",
    "/v1/jobs/{job_id}/log": "get",
    "/v1/jobs/{job_id}/events": "get",
    "/v1/jobs/{job_id}/cancel": "post",
    "/v1/jobs/{job_id}/retry": "post",
    "/metrics": "get",
    "/v1/workers": "get",
    "/v1/agents": "post",
    "/v1/agents/{agent_id}": "delete",
    "/v1/agents/{agent_id}/poll": "post",
    "/v1/agents/{agent_id}/calls/{call_id}/files/{sha256}": "get post put",
    "/v1/agents/{agent_id}/calls/{call_id}/answer": "put",
    "/v1/chunks/{sha256}/sample": "get",
    "/v1/chunks/{sha256}/index": "get",
    "/v1/chunks/{sha256}/ranges": "post",
    "/v1/artifacts": "get",
    "/v1/artifacts/{key}": "delete get",
    "/v1/artifacts/{key}/pin": "delete put",
    "/v1/artifacts/{key}/check": "post",
    "/v1/artifacts/{key}/copy": "get",
    "/v1/artifacts/{key}/disproofs": "get",
    "/v1/artifacts/{key}/reinstate": "post",
    "/v1/artifacts/{key}/tar": "get head",
    "/v1/artifacts/{key}/{form}/{name}": "get head",
}


def test_the_library():
    assert set(ep_context.__all__) == {*LIBRARY, "MAX_MODEL_BYTES", "MovedError"}
    for name, expected in LIBRARY.items():
        found = getattr(ep_context, name)
        members = sorted(member for member in vars(found) if not member.startswith("_"))
        assert f"{' '.join(inspect.signature(found).parameters)} | {' '.join(members)}" == expected


def test_the_client():
    def parameters(function):
        return " ".join(name for name in inspect.signature(function).parameters if name != "self")

    assert set(epcache_client.__all__) == {*CLIENT, *WIRE_TYPES.split()}
    assert all(getattr(epcache_client, name).model_fields for name in WIRE_TYPES.split())
    assert {name: parameters(getattr(epcache_client, name)) for name in CLIENT} == CLIENT
    methods = sorted(each for each in vars(epcache_client.Client).items() if not each[0].startswith("_"))
    assert " ".join(f"{name}({parameters(method)})" for name, method in methods) == CLIENT_METHODS
    commands = parser()._subparsers._group_actions[0].choices
    flags = {name: set(command._option_string_actions) for name, command in commands.items()}
    assert flags == {name: set(text.split()) for name, text in SLIM_COMMANDS.items()}


def test_the_command():
    def flags(group, prefix=""):
        for name, command in group.commands.items():
            if hasattr(command, "commands"):
                yield from flags(command, f"{name} ")
            else:
                spellings = (each for option in command.params for each in (*option.opts, *option.secondary_opts))
                yield prefix + name, {each for each in spellings if each.startswith("-")}

    assert dict(flags(typer.main.get_command(app))) == {name: set(text.split()) for name, text in COMMANDS.items()}


def test_the_routes(server):
    paths = ok(server.http.get("/openapi.json"))["paths"]
    assert {path: " ".join(sorted(methods)) for path, methods in paths.items()} == ROUTES


def test_the_serving_process_loads_no_vendor_library_and_no_model_parser(server):
    folder = models.tar({"m.onnx": models.dense().SerializeToString()})
    ok(server.http.post("/v1/bundles", content=folder, params={"embed": True, "verify": "load"}))
    server.compile(models.dense(), embed=True, verify="load")
    loaded = [each.path for each in psutil.Process(server.process.pid).memory_maps()]
    assert any("pydantic_core" in path for path in loaded)
    assert not [path for path in loaded if any(f"site-packages/{name}" in path for name in ("onnx", "openvino"))]


def test_importing_the_library_turns_telemetry_off_and_loads_nothing_of_the_service():
    script = (
        "import os, sys, ep_context.compile.backends.openvino.native\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], os.environ['OPENVINO_TELEMETRY_OPTOUT'],"
        "{'epcache', 'fastapi', 'pydantic', 'sqlalchemy'} & sys.modules.keys())"
    )
    assert (
        subprocess.run([sys.executable, "-c", script], env={}, capture_output=True, check=True).stdout == b"1 1 set()\n"
    )


def test_no_module_defines_a_constant_twice():
    """Joining two files can make one's constant hide the other's, and no linter says so."""
    twice = []
    for package in (ep_context, epcache, epcache_base, epcache_client):
        for path in Path(package.__file__).parent.rglob("*.py"):
            targets = [each.targets[0] for each in ast.parse(path.read_text()).body if isinstance(each, ast.Assign)]
            names = [
                name.id
                for target in targets
                for name in getattr(target, "elts", [target])
                if isinstance(name, ast.Name)
            ]
            twice += [(path.name, name) for name, times in Counter(names).items() if times > 1]
    assert twice == []
