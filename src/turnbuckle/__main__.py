"""`python -m turnbuckle` is the `turnbuckle` command."""

from turnbuckle.cli import main

raise SystemExit(main())
