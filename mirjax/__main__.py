"""`python -m mirjax` is the `mirjax` command."""

import sys

from mirjax.cli.main import main

sys.exit(main())
