"""The `simplicity-jax` command."""

import argparse
import sys
from collections.abc import Sequence

from simplicity_jax._src.cli import dln, llc
from simplicity_jax._src.core.files import VERSION


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="simplicity-jax")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, dest="command")
    for name, module in {"dln": dln, "llc": llc}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_flags(command)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        parser.exit(1, f"simplicity-jax: error: {error}\n")
    except KeyboardInterrupt:
        sys.exit(130)
