import json
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import quora_han
from quora_han.analysis.explain.explanation import write_heat_map

pytestmark = pytest.mark.slow

MARKUP = '<script>document.title="ran"</script> <img src=x onerror="document.title=1">'
QUESTION = f"Why {MARKUP} {'long' * 60}?"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture(scope="module")
def pages(tiny_run, tmp_path_factory):
    run = shutil.copytree(tiny_run.path, tmp_path_factory.mktemp("pages") / "run")
    analysis = json.loads((run / "analysis.json").read_text())
    analysis["mistakes"][0]["text"] = QUESTION
    analysis["unknown_words"].append(["<script>", 1])
    (run / "analysis.json").write_text(json.dumps(analysis))
    write_heat_map(quora_han.explain(run, QUESTION), run / "map.html")
    return {"report": quora_han.write_report(run), "heat map": run / "map.html"}


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.parametrize(("name", "charts"), [("report", 6), ("heat map", 0)])
def test_the_page_is_self_contained_and_questions_stay_text(browser, pages, name, charts, width):
    page, requests, complaints = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.goto(pages[name].as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [pages[name].as_uri()]
    assert complaints == []
    assert MARKUP in page.inner_text("body")
    assert page.locator("script").count() == 0
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * charts
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    colours = "[...document.querySelectorAll('.word')].map(w => getComputedStyle(w).background)"
    assert len(set(page.evaluate(colours))) > 1
