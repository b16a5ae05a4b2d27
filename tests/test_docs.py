import re
import shutil
import tomllib
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import fairenvs

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
RELEASED_PAGES = sorted((ROOT / "tests" / "stored").glob("docs-*/*.md"))


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def read_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(read_python_blocks, PAGES + RELEASED_PAGES)), ids=get_page_id)
def test_python_blocks_run(page, tmp_path, monkeypatch, request):
    if page.name == "reinforcement-learning.md":
        request.getfixturevalue("single_core")
    for directory in ("agents", "examples"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in read_python_blocks(page):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_ci_runs_the_test_command_of_the_readme():
    (command,) = re.findall(r"^python3 .*pytest.*$", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()


def test_api_reference_lists_every_public_name():
    names = re.findall(r"^::: fairenvs\.(\w+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert set(fairenvs.__all__) <= set(names)


def test_site_navigation_lists_every_page():
    listed = re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(map(get_page_id, PAGES))


def test_version_is_the_same_everywhere():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    assert fairenvs.__version__ == version
    assert f"version: {version}" in (ROOT / "CITATION.cff").read_text(encoding="utf-8").splitlines()
    assert f"## {version}" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").splitlines()


def test_notebook_runs_and_displays_tables_and_a_figure(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "benchmark.ipynb", as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    cells["parameters"].source += "\nTRAIN_STEPS, SEED_COUNT = 20_000, 2"
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)

    def get_result(cell_id, mime_type):
        (result,) = [output for output in cells[cell_id].outputs if output.output_type == "execute_result"]
        return result.data[mime_type]

    leaderboard = get_result("train", "text/html")
    assert "<table" in leaderboard and "<td>cma</td>" in leaderboard
    assert "<svg" in get_result("figure", "image/svg+xml")
    assert "<table" in get_result("audit", "text/html")
