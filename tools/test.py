"""Score trained weights on the test set. The same as `pimm test`."""

import sys

from pimm.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
