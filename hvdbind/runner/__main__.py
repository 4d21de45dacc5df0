from hvdbind.runner.cli import main

raise SystemExit(main())
