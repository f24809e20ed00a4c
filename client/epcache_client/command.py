"""`epcache-client`: compile and pull through a server, on a machine that has neither compilers nor the service."""

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epcache_client.bundle_spec import BundleOptions, MachineBundleOptions
from epcache_client.flags import Flag, flags_of, read_flags
from epcache_client.problems import Problem
from epcache_client.spec import MachineOptions, Options, validated
from epcache_client.terminal import EXIT_CODES, report_failure, say, size

if TYPE_CHECKING:
    from epcache_client.bundle_wire import BundleResult
    from epcache_client.wire import CompileResult

_ENVIRONMENT = "EPCACHE_SERVER and EPCACHE_TOKEN give the server and the token; HTTPS_PROXY and SSL_CERT_FILE apply."


def parser() -> argparse.ArgumentParser:
    """Return the parser of the command line."""
    root = argparse.ArgumentParser(prog="epcache-client", description=_ENVIRONMENT, epilog=EXIT_CODES)
    commands = root.add_subparsers(dest="command", required=True)
    compiling = commands.add_parser("compile", help="Compile an .onnx with its weight files, or a folder of models.")
    compiling.add_argument("model")
    compiling.add_argument("--samples", metavar="FILE.npz", help="Inputs to prove on.")
    pulling = commands.add_parser("pull", help="Save the artifact or the bundle of a named model.")
    pulling.add_argument("model", help="NAME:TAG, a model's SHA-256, or a path.")
    for each, kind in ((compiling, Options), (pulling, MachineOptions)):
        for flag in flags_of(kind, BundleOptions):
            _add_flag(each, flag)
        each.add_argument("-o", "--output", type=Path, default=Path(), metavar="DIR", help="Default: here.")
        each.add_argument("--server", metavar="URL", help="Default: EPCACHE_SERVER.")
        each.add_argument("--json", action="store_true", help="Print JSON; on failure, the problem document.")
    return root


def _add_flag(command: argparse.ArgumentParser, flag: Flag) -> None:
    form: dict[str, Any] = {"metavar": flag.metavar, "choices": flag.choices or None, "type": flag.value_type}
    if flag.is_switch:
        form = {"action": argparse.BooleanOptionalAction if flag.has_negation else "store_true", "default": None}
    elif flag.is_repeatable:
        form["action"] = "append"
    command.add_argument(flag.spelling, help=flag.help.replace("%", "%%"), **form)


def _run(flags: argparse.Namespace) -> "CompileResult | BundleResult":
    from epcache_client.api import Client, again_if_lost
    from epcache_client.bundle_saving import refuse_own_source, warn_of_bundle
    from epcache_client.bundle_wire import BundleResult
    from epcache_client.proof_gaps import warn_of_gap
    from epcache_client.pulling import pull_request

    given = read_flags(flags_of(Options, BundleOptions), vars(flags))
    options = validated(MachineBundleOptions, given)
    try:
        patience = float(os.environ.get("EPCACHE_RETRY_TIMEOUT") or 60)
    except ValueError:
        raise Problem("invalid_settings", "EPCACHE_RETRY_TIMEOUT is a number of seconds.") from None
    with Client(flags.server, patience=patience) as client:

        def get() -> "CompileResult | BundleResult":
            if flags.command == "pull":
                return client.resolve(*pull_request(flags.model, options))
            if Path(flags.model).is_dir():
                refuse_own_source(Path(flags.model), flags.output)
                return client.compile_bundle(flags.model, samples=flags.samples, **given)
            options.refuse_for_one_model(flags.model)
            return client.compile(flags.model, samples=flags.samples, **given)

        def attempt() -> "CompileResult | BundleResult":
            answer = get()
            with contextlib.suppress(OSError):
                if not isinstance(answer, BundleResult) and (flags.output / answer.model).samefile(flags.model):
                    raise Problem("invalid_request", "The result would replace its own source. Choose another name.")
            client.save(answer, flags.output)
            return answer

        answer = again_if_lost(attempt)
    if isinstance(answer, BundleResult):
        warn_of_bundle(answer, options.require)
    else:
        warn_of_gap(answer, options.require)
    return answer


def main() -> None:
    """Run the command, and exit with its code."""
    flags = parser().parse_args()
    try:
        answer = _run(flags)
    except (Problem, OSError) as error:
        sys.exit(report_failure(error, flags.json))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if flags.json:
        print(answer.model_dump_json(indent=2, ensure_ascii=True))
        return
    say(f"{answer.target} ({answer.cache}), key {answer.key}")
    for file in answer.files:
        say(f"  wrote {flags.output / file.name} ({size(file.size)})")
