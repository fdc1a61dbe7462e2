"""Code that the caller names: as `package.module:attribute`, or as an entry point of an installed package."""

import pkgutil
from importlib.metadata import entry_points
from typing import Any, NamedTuple


class Plugins(NamedTuple):
    group: str

    @property
    def installed(self) -> list[str]:
        return sorted(entry_points(group=self.group).names)

    def has(self, name: str) -> bool:
        return ":" in name or name in self.installed

    def load(self, name: str) -> Any:
        return pkgutil.resolve_name(name) if ":" in name else entry_points(group=self.group)[name].load()
