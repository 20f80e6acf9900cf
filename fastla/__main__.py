"""``python -m fastla``."""

from fastla._cli import main

raise SystemExit(main())
