"""`python -m maxtrn VERB`."""

import sys

from maxtrn.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
