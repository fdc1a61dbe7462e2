"""The README and the pages under docs/."""

import re
import tomllib

from ..processes import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def text_of(place):
    """`place` is a page, or one of its `##` sections, named as in a link: "models#other-models"."""
    page, _, anchor = place.partition("#")
    text = PAGES[page].read_text()
    if not anchor:
        return text
    sections = re.split(r"^## ", text, flags=re.MULTILINE)[1:]
    (section,) = (section for section in sections if anchor_of(section.splitlines()[0]) == anchor)
    return section


def code_of(place, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(place), re.MULTILINE | re.DOTALL)


def prose_of(place):
    return re.sub(r"^```.*?^```", "", text_of(place), flags=re.MULTILINE | re.DOTALL)


def install_entry_points(place, site, **more):
    """Makes `site` hold a distribution with the entry points that `place` shows, and `more` in their group."""
    (project,) = map(tomllib.loads, code_of(place, "toml"))
    ((group, points),) = project["project"]["entry-points"].items()
    (info := site / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in (points | more).items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
