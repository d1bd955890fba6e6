"""The README, the changelog and the manual point only at pages, headings and files that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
REPOSITORY_PATH = re.compile(r"(?<![\w/.~-])(?:mirjax|kernels|configs|experiments|tests|docs|\.ci)/[\w./-]*")
# Stands for any script of a folder, in an example command.
PLACEHOLDER = "NAME.py"


def read(path):
    return path.read_text(encoding="utf-8")


def anchors(page):
    """The anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """Each link's file, and its anchor or an empty string."""
    for target in re.findall(r"\]\(([^)\s]+)\)", CODE_BLOCK.sub("", read(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        f"{file.name}#{anchor}"
        for file, anchor in relative_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def missing_paths(text):
    paths = {path.rstrip(".").removesuffix(PLACEHOLDER) for path in REPOSITORY_PATH.findall(text)}
    return sorted(path for path in paths if not (ROOT / path).exists())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_and_repository_paths_of_a_page_exist(page):
    assert not broken_links(page)
    assert not missing_paths(read(page))


def test_the_index_links_to_every_page():
    index = ROOT / "docs" / "README.md"
    assert {index, *(file for file, _ in relative_links(index))} >= set(MANUAL)


def test_the_pages_that_source_and_notebooks_name_exist():
    folders = [ROOT / name for name in ("mirjax", "kernels", "configs", "experiments")]
    files = [file for folder in folders for pattern in ("*.py", "*.ipynb") for file in folder.rglob(pattern)]
    named = {path for file in files for path in re.findall(r"\bdocs/[\w/-]+\.md", read(file))}
    assert named
    assert not missing_paths(" ".join(named))


def test_a_wrong_link_anchor_or_path_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `LLM`'s state\n```sh\n# comment\n```\n"
        "[a](#the-llms-state) [b](#comment) [c](absent.md) [d](https://example.com/absent.md)\n"
    )
    assert broken_links(page) == ["page.md#comment", "absent.md#"]
    assert missing_paths("`docs/README.md`, ~/.cache/mirjax/compiled and tests/absent.py.") == ["tests/absent.py"]
