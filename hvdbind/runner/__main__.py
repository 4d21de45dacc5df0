"""`python -m hvdbind.runner` is hvdrun."""

from hvdbind.runner.cli import main

raise SystemExit(main())
