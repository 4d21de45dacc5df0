"""horovodrun's YAML file, as the flags that it stands for."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from hvdbind.runner.flags import Parser, UsageError

# What goes before a key of each section to make a flag.
_PREFIXES = {
    "params": "",
    "library_options": "",
    "autotune": "autotune_",
    "timeline": "timeline_",
    "stall_check": "stall_check_",
    "logging": "log_",
}


def read_config(path: str, parser: Parser) -> Any:
    """The options that the file gives, for the command line to override."""
    try:
        config = yaml.safe_load(Path(path).read_bytes()) or {}
        options, unknown = parser.parse_known_args(list(_flags(config)))
    except (yaml.YAMLError, UsageError) as error:
        raise UsageError(f"in {path}: {error}") from None
    for flag in unknown:
        logging.getLogger("hvdbind").warning("hvdrun: %s has an unknown setting: %s", path, flag)
    return options


def _flags(config: Any) -> Iterator[str]:
    for section, content in _entries("the file", config):
        if section == "controller":
            if str(content).lower() not in ("gloo", "mpi"):
                raise UsageError(f"controller must be gloo or mpi, not {content!r}")
            yield f"--{content.lower()}"
        elif section not in _PREFIXES:
            raise UsageError(f"{section!r} is not one of controller, {', '.join(_PREFIXES)}")
        else:
            for key, value in _entries(section, content):
                name = section if key == "enabled" else f"{_PREFIXES[section]}{key}"
                yield _flag(name.replace("_", "-"), value)


def _entries(what: str, content: Any) -> list[tuple[Any, Any]]:
    if not isinstance(content, dict):
        raise UsageError(f"{what} should hold lines like `key: value`, not {content!r}")
    return [(key, value) for key, value in content.items() if value is not None]


def _flag(name: str, value: Any) -> str:
    if not isinstance(value, bool):
        return f"--{name}={value}"
    return f"--{name}" if value else f"--no-{name}".replace("no-log-with", "log-without")
