"""`epcache-client`: compile, pull, export and keep models through a server, or be its agent, without the service."""

import argparse
import contextlib
import functools
import io
import os
import signal
import sys
from pathlib import Path
from typing import Any

from epcache_base.problems import Problem
from epcache_client.protocol.flags import Flag, flags_of, read_flags
from epcache_client.protocol.input_data import CALIBRATION_HELP, INPUT_KINDS, SAVE_QUANTISED_HELP
from epcache_client.protocol.spec import BundleOptions, MachineBundleOptions, MachineOptions, Options, validated
from epcache_client.terminal import EXIT_CODES, line_by_line, report_failure

_ENVIRONMENT = "EPCACHE_SERVER and EPCACHE_TOKEN give the server and the token; HTTPS_PROXY and SSL_CERT_FILE apply."
_EXPORT_FLAGS = flags_of(MachineOptions, BundleOptions, without=["target", "name"])


def parser() -> argparse.ArgumentParser:
    """Return the parser of the command line."""
    root = argparse.ArgumentParser(prog="epcache-client", description=_ENVIRONMENT, epilog=EXIT_CODES)
    commands = root.add_subparsers(dest="command", required=True)
    compiling = commands.add_parser("compile", help="Compile an .onnx with its weight files, or a folder of models.")
    compiling.add_argument("model")
    compiling.add_argument("--samples", action="append", metavar="PATH", help="Inputs to prove on. Repeatable.")
    pulling = commands.add_parser("pull", help="Save the artifact or the bundle of a named model.")
    pulling.add_argument("model", help="NAME:TAG, a model's SHA-256, or a path.")
    for each, kind in ((compiling, Options), (pulling, MachineOptions)):
        for flag in flags_of(kind, BundleOptions):
            _add_flag(each, flag)
        each.add_argument("-o", "--output", type=Path, default=Path(), metavar="DIR", help="Default: here.")
        each.add_argument("--save-quantized", type=Path, metavar="DIR", help=SAVE_QUANTISED_HELP)
    keeping = commands.add_parser("sidecar", help="Keep models ready for this machine as DIR/NAME/model.onnx.")
    _add_sidecar_flags(keeping)
    exporting = commands.add_parser("export", help="Save a version for several targets, for use with no server.")
    _add_export_flags(exporting)
    for each in (compiling, pulling, keeping):
        each.add_argument("--calibration", action="append", metavar="PATH", help=f"{CALIBRATION_HELP} Repeatable.")
    for each in (compiling, pulling, keeping, exporting):
        each.add_argument("--server", metavar="URL", help="Default: EPCACHE_SERVER.")
        each.add_argument("--json", action="store_true", help="Print JSON; on failure, the problem document.")
    _add_agent_flags(commands.add_parser("agent", help="Compile and prove for a server, on this machine's devices."))
    return root


def _add_export_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="NAME:TAG")
    add("--target", action="append", required=True, dest="targets", metavar="TARGET", help="Repeatable.")
    add("-o", "--output", required=True, metavar="DIR", help="The package's folder.")
    add("--no-source", action="store_false", dest="with_source", help="Leave out the CPU's variant.")
    for flag in _EXPORT_FLAGS:
        _add_flag(command, flag)


def _add_agent_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--server", metavar="URL", help="Default: EPCACHE_SERVER. The token, of the scope agent, is in EPCACHE_TOKEN.")
    add("--target", action="append", default=[], help="Build only these, by name or as 'qnn-*'. Repeatable.")
    add("--provider", action="append", default=[], metavar="NAME=LIBRARY", help="Register a plugin. Repeatable.")
    add("--name", help="What the server's lists and manifests call it. Default: the host's name.")
    add("--memory", metavar="SIZE", help="The heap that a compile or a run may take. Default: 3/4 of the memory.")
    add("--timeout", type=float, default=3600, metavar="SECONDS", help="For one compile or run. Default: 3600.")
    add("--work-dir", type=Path, metavar="DIR", help="For a task's files. Default: in the user's cache folder.")


def _add_sidecar_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", nargs="*", help="NAME:TAG, or the path of an .onnx or a folder.")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="The shared folder.")
    add("--models", type=Path, metavar="FILE", help="A TOML file that lists models.")
    add("--once", action="store_true", help="End when all are in place.")
    add("--strict", action="store_true", help="Never put a source in place of an artifact.")
    add("--interval", type=float, default=30, help="Seconds between checks for a new version. Default: 30.")
    add("--host", default="127.0.0.1", help="Where /readyz and /healthz listen. Default: 127.0.0.1.")
    add("--port", type=int, default=8001, help="With 0, any free one. Default: 8001.")
    for flag in flags_of(MachineOptions, BundleOptions, without=["toolchain", "name", "force"]):
        _add_flag(command, flag)


def _add_flag(command: argparse.ArgumentParser, flag: Flag) -> None:
    form: dict[str, Any] = {"metavar": flag.metavar, "choices": flag.choices or None, "type": flag.value_type}
    if flag.is_switch:
        form = {"action": argparse.BooleanOptionalAction if flag.has_negation else "store_true", "default": None}
    elif flag.is_repeatable:
        form["action"] = "append"
    command.add_argument(flag.spelling, help=flag.help.replace("%", "%%"), **form)


def _patience() -> float:
    try:
        return float(os.environ.get("EPCACHE_RETRY_TIMEOUT") or 60)
    except ValueError:
        raise Problem("invalid_settings", "EPCACHE_RETRY_TIMEOUT is a number of seconds.") from None


def _run_sidecar(flags: argparse.Namespace) -> None:
    from epcache_client.cli.log_lines import log_to_stderr
    from epcache_client.http.client import Client
    from epcache_client.sidecar.model_list import read_model_list
    from epcache_client.sidecar.sidecar import SidecarFlags, run_sidecar, through_server

    given = read_flags(flags_of(MachineOptions, BundleOptions), vars(flags))
    given |= {"calibration": flags.calibration} if flags.calibration else {}
    if given and not flags.model:
        parser().error("--target, --dim and the like apply to models among the arguments; there is none")
    if not (0.1 <= flags.interval <= 86400 and 0 <= flags.port <= 65535):
        parser().error("--interval is from 0.1 to 86400 seconds, and --port from 0 to 65535")
    listed = read_model_list(flags.models, flags.model, given)
    Client(flags.server).close()  # an address that is missing or malformed would never begin to work
    log_to_stderr(os.environ.get("EPCACHE_LOG_FORMAT"))
    # As an exception, so that partial files are removed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM if flags.once else 0))
    run_sidecar(
        through_server(flags.server, _patience(), flags.output),
        listed,
        SidecarFlags(*(getattr(flags, each) for each in SidecarFlags._fields)),
    )


def _run_agent(flags: argparse.Namespace) -> None:
    from epcache_client.agent.agent import run_agent
    from epcache_client.agent.settings import read_settings
    from epcache_client.cli.log_lines import log_to_stderr

    settings = read_settings(flags)
    log_to_stderr(os.environ.get("EPCACHE_LOG_FORMAT"))
    # As an exception, so that the task is handed back and its files are removed.
    for name in ("SIGTERM", "SIGBREAK", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda *_: sys.exit(0))
    run_agent(settings)


def _export(flags: argparse.Namespace) -> None:
    from epcache_client.cli.export import export, report_export
    from epcache_client.http.client import Client

    given, show = read_flags(_EXPORT_FLAGS, vars(flags)), line_by_line()
    # As an exception, so that a save ends in order.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    connect = functools.partial(Client, flags.server, patience=_patience(), progress=show)
    saved = export(connect, flags.model, flags.targets, given, flags.output, show, with_source=flags.with_source)
    report_export(saved, flags.output, with_source=flags.with_source, as_json=flags.json)


def _fetch(flags: argparse.Namespace) -> None:
    from epcache_client.cli.commands import Fetch, fetch_and_save, pull_of, refuse_own_source, report
    from epcache_client.http.client import Client
    from epcache_client.local.requests import Inputs, build_request, bundle_request
    from epcache_client.local.saving.folder import Folder

    given = read_flags(flags_of(Options, BundleOptions), vars(flags))
    options = validated(MachineBundleOptions, given)
    # As an exception, so that a save ends in order.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    show, place = line_by_line(), Folder(flags.output)
    with Client(flags.server, patience=_patience(), progress=show) as client:
        inputs: Inputs = {kind: vars(flags).get(kind) for kind in INPUT_KINDS}
        if flags.command == "pull":
            fetch = pull_of(flags.model, options, flags.calibration, flags.output)
        elif Path(flags.model).is_dir():
            refuse_own_source(Path(flags.model), flags.output)
            fetch = Fetch.of(*bundle_request(flags.model, inputs, given))
        else:
            options.refuse_for_one_model(flags.model, has_buckets=bool(options.buckets))
            of_build = {name: value for name, value in given.items() if name in Options.model_fields}
            fetch = Fetch.of(*build_request(flags.model, inputs, None, of_build)).as_needed(given)
        quantised = Folder(flags.save_quantized) if flags.save_quantized else None
        result = fetch_and_save(fetch, lambda: contextlib.nullcontext(client), place, show, quantised)
    report(result, options.require, place, quantised, flags.json)


def main() -> None:
    """Run the command, and exit with its code."""
    flags = parser().parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows has a code page that lacks most letters
    try:
        {"sidecar": _run_sidecar, "agent": _run_agent, "export": _export}.get(flags.command, _fetch)(flags)
    except (Problem, OSError) as error:
        sys.exit(report_failure(error, getattr(flags, "json", False)))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
