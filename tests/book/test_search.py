"""Search, as a reader uses it: in the sample book, and in the real one from disk and served."""

import re
import sys
from urllib.parse import urldefrag

import pytest

pytestmark = pytest.mark.site
expect = pytest.importorskip("playwright.sync_api").expect

from bs4 import BeautifulSoup  # noqa: E402
from site_fixtures import SITE, server  # noqa: E402

from book._tools import browser  # noqa: E402

pytest_plugins = ["site_fixtures"]


def search(page, query):
    """The results on the search page."""
    page.locator(".bd-search-container input").fill(query)
    expect(page.locator("#search-results")).to_have_attribute("data-query", query)
    return page.locator("#search-results li")


def address(result):
    return result.locator("a").get_attribute("href").removeprefix("./")


def search_page(chromium, site):
    with browser.visit(chromium, (site / "search.html").as_uri(), 375) as (page, errors):
        yield page
        assert errors == []


@pytest.fixture(scope="module")
def in_sample(chromium, sample):
    yield from search_page(chromium, sample)


@pytest.fixture(scope="module")
def in_book(chromium):
    yield from search_page(chromium, SITE)


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("ds", "chapter2.html#where-it-comes-from"),
        ("DS", "chapter2.html#where-it-comes-from"),
        ("dgamma", "chapter2.html#where-it-comes-from"),
        ("dγ", "chapter2.html#where-it-comes-from"),
        (r"d\gamma", "chapter2.html#where-it-comes-from"),
        ("rstd", "chapter2.html#another-ds"),
        ("S", "notation.html#forward"),
        ("plateau", "chapter2.html#where-it-comes-from"),
        ("what is a plateau?", "chapter2.html#where-it-comes-from"),
        ("warp", "notation.html#term-warp"),
        ("double", "api.html#sample.double"),
        ("sample.double()", "api.html#sample.double"),
        ("folding", "chapter.html#figures-and-folds"),
        ("admonit", "chapter.html#figures-and-folds"),
        ("admonision", "chapter.html#figures-and-folds"),
        ("polynomial", "chapter.html#long-lines"),
    ],
)
def test_the_first_result_explains_it(in_sample, query, first):
    assert address(search(in_sample, query).first) == f"book/{first}"


ROLLING, TOTAL = "chapter2.html#rolling-sum-one-more-element", "notation.html#term-travelling-total"


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("RollingSum2d", ["api.html#sample.RollingSum2d"]),
        ("rollingsum", []),
        ("rolling_sum", []),
        ("nn.RollingSum", []),
        # The front page uses these words more, but the glossary links to the chapter.
        ("travelling total", [TOTAL]),
        ("tt", [TOTAL]),
        ("TravelTotal", ["api.html#sample.TravelTotal", TOTAL]),
    ],
)
def test_another_name_for_a_thing_finds_its_section(in_sample, query, first):
    found = [address(result) for result in search(in_sample, query).all()]
    assert found[: len(first) + 1] == [f"book/{url}" for url in [*first, ROLLING]]


@pytest.mark.parametrize("query", ["spoiler", "zzzz", "(", "\\", "<script>"])
def test_what_is_folded_or_absent_is_not_found(in_sample, query):
    assert search(in_sample, query).count() == 0
    expect(in_sample.get_by_role("status")).to_have_text(f"Nothing in the book matches “{query}”.")


def test_an_excerpt_is_the_sentence_with_its_maths_typeset(in_sample):
    excerpt = search(in_sample, "ds").first.locator("p")
    assert excerpt.inner_text().startswith("The gradient")
    assert excerpt.locator("mark mjx-container").count() == 1
    assert excerpt.locator("code").inner_text() == "<img src=x>"


@pytest.mark.parametrize("width", browser.WIDTHS.values())
def test_the_dialog_works_by_keyboard_and_closes_on_its_own_page(chromium, sample, width):
    with browser.visit(chromium, (sample / "book/chapter2.html").as_uri(), width) as (page, errors):
        page.keyboard.press("Control+k")
        page.keyboard.type("rstd")
        page.locator("dialog li a", has_text="Another ds").wait_for()
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect(page.locator("#another-ds")).to_be_focused()
        assert page.locator("dialog[open]").count() == 0
        assert errors == []


def test_escape_closes_the_dialog_from_a_result(chromium, sample):
    with browser.visit(chromium, (sample / "book/chapter2.html").as_uri(), 1400) as (page, errors):
        page.keyboard.press("Control+k")
        page.keyboard.type("rstd")
        page.locator("dialog li a", has_text="Another ds").press("Escape")
        expect(page.locator("dialog[open]")).to_have_count(0)
        assert errors == []


def built(name):
    return BeautifulSoup((SITE / name).read_bytes(), "html.parser")


def test_every_api_name_of_the_book_leads_to_its_entry(in_book):
    api = built("book/reference/api.html")
    names = [tag["id"] for tag in api.select("dl.function > dt[id], dl.class > dt[id]")]
    assert "normlib.convert" in names
    for name in names:
        first = search(in_book, name.rpartition(".")[2]).first
        assert urldefrag(address(first)).fragment == name


@pytest.mark.parametrize("symbol", ["ds", "db", "dx", "dgamma", "ddy"])
def test_a_gradient_leads_to_its_derivation(in_book, symbol):
    results = search(in_book, symbol)
    assert "notation.html" in address(results.nth(1))
    assert all(excerpt.strip() for excerpt in results.locator("p").all_inner_texts())
    assert results.locator(".math:not(:has(mjx-container))").count() == 0
    path, section = urldefrag(address(results.first))
    assert path.startswith("book/derive/")
    assert built(path).select(f"[id='{section}'] > .tag_derivation")


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("RMSNorm", "rms norm"),
        ("layernorm", "layer norm"),
        ("torch.nn.BatchNorm2d", "batch norm"),
        ("SyncBatchNorm", "synchronized batch norm|syncbatchnorm"),
        ("syncbn", "synchronized batch norm|syncbatchnorm"),
        ("NHWC", "channels-last"),
        ("NCHW", "contiguous"),
    ],
)
def test_a_name_from_code_leads_to_a_chapter(in_book, query, words):
    found = [urldefrag(address(result)) for result in search(in_book, query).all()]
    chapters = [url for url in found[:4] if url.url.startswith(("book/derive/", "book/build/"))]
    assert chapters, found
    path, anchor = chapters[0]
    section = built(path).select_one(f"[id='{anchor}']" if anchor else "article")
    assert re.search(words, " ".join(section.text.lower().split()))


@pytest.mark.exhaustive
def test_make_serve(chromium):
    # --old-file: serve what is built, even if a page has been edited since.
    make = ["make", "serve", "PORT=0", f"PYTHON={sys.executable}", "--old-file=_build/html/.built"]
    with (
        server(make, r"http://127\.0\.0\.1:\d+/") as (url, _),
        browser.visit(chromium, f"{url}search.html", 1400) as (page, errors),
    ):
        page.goto(url)
        page.wait_for_url("**/book/index.html")
        page.locator(".search-button-field").click()
        page.keyboard.type("ds")
        page.keyboard.press("Enter")
        page.locator("#search-results li a").first.click()
        page.wait_for_url("**/book/derive/*")
        page.go_back()
        expect(page.locator("#search-results li").first).to_contain_text("ds")
        assert errors == []
