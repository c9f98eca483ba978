"""Runs the Python examples of the README and the docs, and follows their links.

A page's blocks run as one script. A block whose first line is `# torchrun` runs alone, on two ranks. A fragment that
cannot run is fenced as `py`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from triton_ascend_port.demos.ranks import LOOPBACK, torchrun_arguments

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def scripts():
    for page in PAGES:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
        if plain := [block for block in blocks if not block.startswith("# torchrun")]:
            yield pytest.param("\n".join(plain), [], id=page.name)
        for block in (block for block in blocks if block not in plain):
            yield pytest.param(block, torchrun_arguments(2), id=f"{page.name} torchrun")


@pytest.mark.end_to_end
@pytest.mark.parametrize(("source", "launcher"), list(scripts()))
def test_example(source, launcher, tmp_path):
    (tmp_path / "example.py").write_text(source)
    environment = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, *launcher, "example.py"], cwd=tmp_path, env=environment, check=True, timeout=600)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
