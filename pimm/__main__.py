"""`python -m pimm` is the `pimm` command."""

from pimm.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
