"""Train a model from a config. The same as `pimm train`."""

import sys

from pimm.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
