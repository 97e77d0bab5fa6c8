"""The built book in a browser, and the machinery that builds it. Run by `make check-site`."""

import shutil
import sys

import pytest

pytestmark = pytest.mark.site
expect = pytest.importorskip("playwright.sync_api").expect

from site_fixtures import REPOSITORY, SAMPLE, SITE, URL, command, notebook_text  # noqa: E402

from book._tools import ROOT, browser, checks  # noqa: E402

pytest_plugins = ["site_fixtures"]

# Named from the sources, so that a page missing from the site fails.
SOURCES = sorted(path.relative_to(ROOT) for path in ROOT.glob("book/**/*.md"))
SOURCES = [path for path in SOURCES if ".ipynb_checkpoints" not in path.parts]
PAGES = [path.with_suffix(".html").as_posix() for path in SOURCES]
HEADER = "---\nkernelspec: {name: python3, display_name: Python 3}\njupytext:\n"
HEADER += "  text_representation: {extension: .md, format_name: myst}\n---\n\n# Title\n\n"
# It gets as far as the division only if the kernel needed no port, which another could have taken.
DIVISION = """from ipykernel import get_connection_info
assert get_connection_info(unpack=True)["transport"] == "ipc"
1 / 0"""
WIDE = "table wider than the page"


def problems(chromium, site, name):
    return checks.links(site / name, site) + checks.in_browser(chromium, (site / name).as_uri())


def code_cell(code):
    return f"```{{code-cell}} ipython3\n{code}\n```\n"


@pytest.mark.parametrize("name", [*PAGES, "search.html"])
def test_page_of_the_book(chromium, name):
    assert (SITE / name).exists(), "run `make book` first"
    assert problems(chromium, SITE, name) == []
    assert "not answered yet" not in (SITE / name).read_text()
    source = (ROOT / name).with_suffix(".md")
    if source.exists() and "{code-cell}" in source.read_text():
        assert "btn-notebook" in (SITE / name).read_text()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (r'<span class="math">\(x^2\)</span> <a id="a" href="#a">sound</a>', None),
        (r'<span class="math">\(\nosuchcommand\)</span>', "unrendered maths"),
        (r'<span class="math">\(x^2^3\)</span>', "unrendered maths"),
        (r'<span class="math">\(x</span>', "unrendered maths"),
        (r"<p>$ \alpha $</p>", "unrendered maths"),
        ("<script>missing()</script>", "script error"),
        ('<script src="missing.js"></script>', "script error"),
        ('<a href="missing.html">link</a>', "broken link"),
        ('<a href="page.html#missing">link</a>', "broken anchor"),
        ('<img src="dot.svg">', "image without alt text"),
        ('<img src="dot.svg" alt="_images/dot.svg">', "image without alt text"),
        (f'<article><pre style="overflow: auto">{"long " * 40}</pre></article>', "code cut off"),
        (f'<article style="overflow: auto"><table>{"<td>wide" * 30}</table></article>', WIDE),
        ('<mjx-container tabindex="0"></mjx-container>', "formulas that are needless Tab stops"),
        ('<div style="width: 500px">wide</div>', "sideways scroll"),
        ('<article><details><p style="width: 500px">wide</details></article>', "sideways scroll"),
    ],
)
def test_each_check_can_fail(chromium, sample, tmp_path, body, expected):
    mathjax = (sample / "_static" / "tex-svg-full.js").as_uri()
    (tmp_path / "dot.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    settings = "MathJax = {options: {enableMenu: false}}"
    scripts = f'<script>{settings}</script><script src="{mathjax}"></script>'
    (tmp_path / "page.html").write_text(f"<!doctype html>{body}{scripts}")
    found = {problem.split(":")[0] for problem in problems(chromium, tmp_path, "page.html")}
    assert found == ({expected} if expected else set())


@pytest.mark.parametrize("name", ["book/chapter.html", "book/api.html"])
def test_wide_content_and_autodoc_pass(chromium, sample, name):
    assert problems(chromium, sample, name) == []


def test_buttons_work(chromium, sample):
    url = (sample / "book/chapter.html").as_uri()
    with browser.visit(chromium, url, browser.WIDTHS["desktop"]) as (page, _):
        page.locator(".primary-toggle:visible").click()
        expect(page.locator(".search-button-field")).not_to_be_in_viewport()
        page.locator(".primary-toggle:visible").click()
        with page.expect_download() as download:
            page.locator(".btn-notebook").click()
        assert download.value.suggested_filename == "chapter.ipynb"
        assert "answer = 6 * 7" in notebook_text(download.value.path(), "code")
        assert page.locator(".search-button__button:visible").count() == 1
        page.locator(".search-button__button:visible").click()
        page.locator("input[type=search]:visible").fill("admonition")
        page.keyboard.press("Enter")
        page.locator("#search-results a", has_text="Figures and folds").wait_for()
    with browser.visit(chromium, url, browser.WIDTHS["phone"]) as (page, _):
        page.locator(".primary-toggle:visible").click()
        page.locator("dialog[open] a", has_text="The API").wait_for()
        page.keyboard.press("Escape")
        page.locator(".secondary-toggle:visible").click()
        page.locator("dialog[open] a", has_text="Figures and folds").wait_for()


def test_no_address_no_links(sample):
    html = (sample / "book/chapter.html").read_text()
    assert "btn-notebook" in html
    assert 'href="http' not in html
    assert "git+" not in notebook_text(sample / "_sources/book/chapter.ipynb", "code")


@pytest.mark.exhaustive
def test_address_adds_links(chromium, published):
    site, repository, url = published, REPOSITORY, URL
    html = (site / "book/chapter.html").read_text()
    assert problems(chromium, site, "book/chapter.html") == []
    assert f'href="{repository}"' in html
    assert "google.com/github/OWNER/NAME/blob/notebooks/book/chapter.ipynb" in html
    assert "btn-colab" not in (site / "book/api.html").read_text()
    notebook = site / "_sources/book/chapter.ipynb"
    assert f"normlib @ git+{repository}" in notebook_text(notebook, "code")
    assert f"[the API]({url}/book/api.html#sample)" in notebook_text(notebook, "markdown")


def test_faults_fail_the_build(tmp_path):
    source = shutil.copytree(SAMPLE, tmp_path / "source")
    noisy = code_cell("import sys\nprint('noise', file=sys.stderr)")
    faults = f"{noisy}\n{{eval}}`unset`\n\n{{py:func}}`normlib.missing`\n\n{code_cell(DIVISION)}"
    (source / "book/chapter.md").write_text(HEADER + faults)
    (source / "book/stray.md").write_text("# Stray\n")
    result = command("build", "--source", source, "--out", tmp_path / "out")
    assert result.returncode == 1
    for expected in ["stderr was", "'unset'", "normlib.missing", "ZeroDivisionError", "stray.md"]:
        assert expected in result.stderr


def test_runner_reports_a_failure_and_ignores_the_users_kernel(tmp_path):
    (tmp_path / "kernels/python3").mkdir(parents=True)
    (tmp_path / "kernels/python3/kernel.json").write_text('{"argv": ["false"]}')
    good, bad = tmp_path / "good.md", tmp_path / "bad.md"
    good.write_text(HEADER + code_cell(f"import sys\nassert sys.prefix == {sys.prefix!r}"))
    bad.write_text(HEADER + code_cell(DIVISION))
    result = command("run", "--jobs", 2, good, bad, JUPYTER_PATH=str(tmp_path))
    assert result.returncode == 1
    assert "1 of 2 passed" in result.stdout
    assert "ZeroDivisionError" in result.stderr
