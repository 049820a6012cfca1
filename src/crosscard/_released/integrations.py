"""Where the released names of `crosscard.integrations` are today. This package's docstring describes the tables."""

MODULES: dict[str, str] = {}

NAMES: dict[str, dict[str, str]] = {}

MEMBERS: dict[str, dict[str, str]] = {}
