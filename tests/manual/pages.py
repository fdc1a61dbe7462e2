"""The README and the pages under docs/."""

import re
import tomllib

from ..processes import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def code_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", PAGES[page].read_text(), flags=re.MULTILINE | re.DOTALL)


def install_entry_points(page, site, **more):
    """Makes `site` hold a distribution with the page's entry points, and `more` in their group."""
    (project,) = map(tomllib.loads, code_of(page, "toml"))
    ((group, points),) = project["project"]["entry-points"].items()
    (info := site / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in (points | more).items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
