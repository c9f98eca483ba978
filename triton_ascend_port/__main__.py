"""`python -m triton_ascend_port demo` and `doctor`."""

import argparse
import sys

from . import doctor
from .demos import tour


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m triton_ascend_port")
    commands = parser.add_subparsers(required=True, metavar="{demo,doctor}")
    for name, module in {"demo": tour, "doctor": doctor}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args()
    return args.run(args)


if __name__ == "__main__":
    sys.exit(main())
