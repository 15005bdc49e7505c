"""The `farm` command."""

import sys

from farm.own_packages import own_packages


def main() -> None:
    with own_packages():
        from farm import cli

        sys.exit(cli.main(sys.argv[1:]))


if __name__ == "__main__":
    main()
