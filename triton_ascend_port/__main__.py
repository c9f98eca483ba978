"""`python -m triton_ascend_port demo`."""

import argparse
import sys

from .demos import tour


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m triton_ascend_port")
    commands = parser.add_subparsers(required=True, metavar="command")
    tour.add_arguments(commands.add_parser("demo", help=tour.__doc__, description=tour.__doc__))
    return tour.run(parser.parse_args())


if __name__ == "__main__":
    sys.exit(main())
