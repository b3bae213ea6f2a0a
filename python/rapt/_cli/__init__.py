"""The `rapt` command. Each subcommand is a module with an `add_parser` function."""

import os
import sys
from collections.abc import Sequence

import rapt
from rapt._cli import bench, doctor, run
from rapt._cli.arguments import Parser, UsageError

_SUBCOMMANDS = (doctor, bench, run)

_EXIT_FAILURE = 1
_EXIT_USAGE = 2
# As a shell reports a process ended by SIGINT or SIGPIPE.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    try:
        arguments = _make_parser().parse_args(argv)
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except UsageError as error:
        return _fail(str(error), _EXIT_USAGE)
    except MemoryError as error:
        return _fail(f"out of memory. {error}", _EXIT_FAILURE)
    except rapt.Error as error:
        return _fail(str(error), _EXIT_FAILURE)
    except KeyboardInterrupt:
        return _fail("interrupted", _EXIT_INTERRUPTED)
    except BrokenPipeError:
        # Python flushes stdout again on exit, and would complain of the same closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    return status


def _make_parser() -> Parser:
    parser = Parser(prog="rapt", description="Exact attention in linear memory.")
    parser.add_argument("--version", action="version", version=f"rapt {rapt.__version__}")
    subparsers = parser.add_subparsers(title="commands", required=True)
    for subcommand in _SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    return parser


def _fail(message: str, status: int) -> int:
    print("rapt:", *message.split(), file=sys.stderr)
    return status
