"""The `farm` command."""

import sys

from farm.cli import app


def main() -> None:
    sys.exit(app.main(sys.argv[1:]))


if __name__ == "__main__":
    main()
