"""`epcache-client`: compile and pull through a server, on a machine that has neither compilers nor the service."""

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from epcache_client.problems import Problem
from epcache_client.terminal import EXIT_CODES, report_failure, say, size

if TYPE_CHECKING:
    from epcache_client.wire import CompileResult

_ENVIRONMENT = "EPCACHE_SERVER and EPCACHE_TOKEN give the server and the token; HTTPS_PROXY and SSL_CERT_FILE apply."


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="epcache-client", description=_ENVIRONMENT, epilog=EXIT_CODES)
    commands = root.add_subparsers(dest="command", required=True)
    compiling = commands.add_parser("compile", help="Compile an .onnx with its weight files, and save the result.")
    compiling.add_argument("model")
    compiling.add_argument("--target", default="openvino-cpu", help="Default: openvino-cpu, the server's own.")
    compiling.add_argument("--force", action="store_true", help="Compile again, even if the result is cached.")
    compiling.add_argument("--verify", choices=["outputs", "load"], default="outputs", help="What to prove.")
    compiling.add_argument("--samples", metavar="FILE.npz", help="Inputs to prove on.")
    compiling.add_argument("--tolerance", type=float, help="The largest relative error of an output.")
    compiling.add_argument("--allow-cpu", action=argparse.BooleanOptionalAction, default=True, help="For some nodes.")
    compiling.add_argument("--memory-budget", metavar="SIZE", help="Cut the graph to fit: 768MiB.")
    pulling = commands.add_parser("pull", help="Save the artifact of a named model.")
    pulling.add_argument("model", help="NAME:TAG, a model's SHA-256, or a path.")
    pulling.add_argument("--target", help="Default: the best for this machine's ONNX Runtime.")
    for each in (compiling, pulling):
        each.add_argument("--dim", action="append", default=[], metavar="NAME=N", help="Fix a dimension. Repeatable.")
        each.add_argument("--shape", action="append", default=[], metavar="INPUT=1x3x8", help="Fix an input's shape.")
        each.add_argument("--option", action="append", default=[], metavar="NAME=VALUE", help="A provider option.")
        each.add_argument("--cpu", action="append", metavar="NAME", help="An operator type or node to keep on the CPU.")
        each.add_argument("--require", choices=["outputs", "load"], help="Fail if less than this is proven.")
        each.add_argument("--precision", choices=["f32", "bf16", "f16"], help="Default: the target's own.")
        each.add_argument("--toolchain", default="default", help="Which vendor versions, with --target.")
        each.add_argument("--embed", action="store_true", help="Write one .onnx that holds the blob.")
        each.add_argument("--name", help="The result's name. Default: MODEL_ctx.onnx.")
        each.add_argument("-o", "--output", type=Path, default=Path(), metavar="DIR", help="Default: here.")
        each.add_argument("--server", metavar="URL", help="Default: EPCACHE_SERVER.")
        each.add_argument("--json", action="store_true", help="Print JSON; on failure, the problem document.")
    return root


def _run(flags: argparse.Namespace) -> "CompileResult":
    from epcache_client.api import Client, again_if_lost
    from epcache_client.pairs import parse_options
    from epcache_client.proof_gaps import warn_of_gap
    from epcache_client.pulling import wish_from_flags

    own = ("command", "model", "dim", "shape", "option", "samples", "output", "server", "json")
    choices = {name: value for name, value in vars(flags).items() if name not in own and value is not None}
    options = parse_options(flags.dim, flags.shape, flags.option, **choices)
    try:
        patience = float(os.environ.get("EPCACHE_RETRY_TIMEOUT") or 60)
    except ValueError:
        raise Problem("invalid_settings", "EPCACHE_RETRY_TIMEOUT is a number of seconds.") from None
    with Client(flags.server, patience=patience) as client:

        def attempt() -> "CompileResult":
            if flags.command == "pull":
                answer: CompileResult = client.resolve(*wish_from_flags(flags.model, flags.target, options))
            else:
                answer = client.compile(flags.model, samples=flags.samples, **options.model_dump())
            with contextlib.suppress(OSError):
                if (flags.output / answer.model).samefile(flags.model):
                    raise Problem("invalid_request", "The result would replace its own source. Choose another name.")
            client.save(answer, flags.output)
            return answer

        answer = again_if_lost(attempt)
    warn_of_gap(answer, options.require)
    return answer


def main() -> None:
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
