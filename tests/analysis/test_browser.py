import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time

import pandas as pd
import pytest
from conftest import ROOT, tiny_settings
from playwright.sync_api import expect, sync_playwright

import quora_han
from quora_han.analysis.pages import render
from quora_han.core.sample import SAMPLE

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
    page = render("explanation_page.html", explanation=quora_han.explain(run, QUESTION))
    (run / "map.html").write_text(page, encoding="utf-8")
    return {"report": quora_han.write_report(run), "heat map": run / "map.html"}


def is_dark(element):
    colour = element.evaluate("element => getComputedStyle(element).backgroundColor")
    return max(map(int, re.findall(r"\d+", colour))) < 64


@pytest.mark.parametrize(("width", "scheme"), [(320, "dark"), (1280, "light")])
@pytest.mark.parametrize(("name", "charts"), [("report", 6), ("heat map", 0)])
def test_a_page_stands_alone_and_questions_stay_text(browser, pages, name, charts, width, scheme):
    page, requests, complaints = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.emulate_media(color_scheme=scheme)
    page.goto(pages[name].as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [pages[name].as_uri()]
    assert complaints == []
    assert MARKUP in page.inner_text("body")
    assert page.locator("script").count() == 0
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * charts
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    cut_off = (
        "[...document.querySelectorAll('.columns > *')].some(c => c.scrollWidth > c.clientWidth)"
    )
    assert not page.evaluate(cut_off)
    colours = "[...document.querySelectorAll('.word')].map(w => getComputedStyle(w).background)"
    assert len(set(page.evaluate(colours))) > 1
    assert is_dark(page.locator(".han")) == is_dark(page.locator("body")) == (scheme == "dark")


def test_a_table_of_many_labels_fits_a_phone_and_names_stay_text(browser, tmp_path):
    table = pd.read_csv(SAMPLE / "train.csv")
    labels = table.target.map({0: "<b>a_long_and_harmless_question", 1: "disappointment|rude"})
    labels[::10] = "rude"
    table = pd.DataFrame({"text": table.question_text, "labels": labels})
    table.to_csv(tmp_path / "t.csv", index=False)
    run = quora_han.train(tmp_path / "t.csv", tmp_path / "run", tiny_settings(model="linear"))
    page = browser.new_page(viewport={"width": 320, "height": 800})
    page.goto(quora_han.write_report(run).as_uri())

    assert "<b>a_long_and_harmless_question" in page.inner_text("#classes")
    assert page.evaluate("document.querySelector('#classes').getBoundingClientRect().right") <= 320


@pytest.fixture
def lab(tmp_path):
    """The address of a JupyterLab on loopback, which serves a copy of the notebooks."""
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    options += ["--IdentityProvider.token=test", "--LabApp.expose_app_in_browser=True"]
    options += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(tmp_path / name) for name in places}
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/lab/tree/notebooks/{{}}.ipynb?token=test".format
        server.terminate()


@pytest.mark.slowest
def test_jupyterlab_shows_progress_survives_an_interruption_and_shows_the_report(browser, lab):
    # An emulated colour scheme would overrule the one that the notebook hands to the report.
    page = browser.new_page(viewport={"width": 1200, "height": 4000}, color_scheme="null")
    patience = {"timeout": 240_000}
    page.goto(lab("2-train-and-compare"))
    expect(page.get_by_text("| Idle")).to_be_visible(**patience)

    def ask(command):
        page.evaluate(f"() => {{ jupyterapp.commands.execute('notebook:{command}') }}")

    ask("run-all-cells")
    expect(page.locator("progress").first).to_be_visible(**patience)
    ask("interrupt-kernel")
    expect(page.get_by_text("KeyboardInterrupt").first).to_be_visible(**patience)
    # For a moment after an error the kernel drops what it is sent.
    kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
    request = f"{kernel}.requestExecute({{code: '', silent: true}}).done"
    while page.evaluate(f"{request}.then(reply => reply.content.status)") == "aborted":
        time.sleep(0.1)
    ask("run-all-cells")
    expect(page.get_by_text(re.compile(r"train: +\d\d%, .* \d\d:\d\d left")).first).to_be_visible(
        **patience
    )
    expect(page.locator("iframe[title='The report']")).to_be_visible(**patience)
    report = page.frame_locator("iframe[title='The report']")
    report.get_by_role("link", name="Bias").click()
    expect(report.get_by_text("The positive class is “insincere”")).to_be_attached()
    expect(page.get_by_role("cell", name="better")).to_be_visible()
    assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0
    assert not is_dark(report.locator("main"))
    theme = {"theme": "JupyterLab Dark"}
    page.evaluate("theme => { jupyterapp.commands.execute('apputils:change-theme', theme) }", theme)
    expect(report.locator("main")).to_have_css("background-color", "rgb(20, 23, 28)", **patience)
