"""One command line for several of this package's modules."""

import argparse
import sys
from importlib import import_module
from typing import NamedTuple


class Command(NamedTuple):
    module: str  # with a main() that parses sys.argv, and may return an exit status
    summary: str


def dispatch(description: str, noun: str, commands: dict[str, Command]) -> int:
    """Imports only the module that the first argument names, since each needs other packages."""
    width = max(map(len, commands))
    parser = argparse.ArgumentParser(
        usage=f"%(prog)s {noun} [--help] [OPTION ...]",
        description=description,
        epilog="\n".join(f"  {name:{width}}  {command.summary}" for name, command in commands.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=commands, metavar=noun, help="one of those below")
    name = parser.parse_args(sys.argv[1:2]).name
    try:
        module = import_module(f"comparison.{commands[name].module}")
    except ModuleNotFoundError as error:
        parser.error(f"`{name}` needs the Python package {error.name}, which {sys.executable} lacks")
    sys.argv[:2] = [f"{parser.prog} {name}"]
    return module.main() or 0


def positive(text: str) -> int:
    """An argument's type."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is out of range; use at least 1")
    return int(text)
