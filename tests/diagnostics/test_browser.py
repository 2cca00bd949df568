"""Both pages in a real browser, at the widths of a laptop and a phone. PIMM_SCREENSHOTS names a folder for pictures."""

import json
import os
import shutil
from pathlib import Path

import pytest

from pimm.cli import main
from tests.support import Points, hooks, train

WIDTHS = {"laptop": 1366, "phone": 390}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    driver = shutil.which("chromedriver")
    if driver is None:
        pytest.skip("needs Chromium and its chromedriver")
    options = webdriver.ChromeOptions()
    for flag in ["--headless", "--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND", *QUIET]:
        options.add_argument(flag)
    if os.getuid() == 0:  # Chromium's sandbox does not start under root, as in a container.
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def show(browser, page, width):
    """Open the page, and check what holds for every page."""
    screen = dict(width=WIDTHS[width], height=1400, deviceScaleFactor=1, mobile=width == "phone")
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get_log("performance")
    url = Path(page).absolute().as_uri()
    browser.get(url)
    if folder := os.environ.get("PIMM_SCREENSHOTS"):
        browser.save_screenshot(f"{folder}/{Path(page).stem}-{width}.png")

    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {request for request in requests if not request.startswith("data:")} == {url}
    assert browser.get_log("browser") == []
    assert browser.execute_script("return document.documentElement.scrollWidth") <= WIDTHS[width]


@pytest.mark.parametrize("width", WIDTHS)
def test_the_report(browser, width):
    data = dict(train=dict(type=Points, broken=[3]), val=dict(type=Points, size=5), max_bad_samples=1)
    train("exp/a run with quite a long name", epoch=8, data=data, hooks=hooks(dict(type="ClsEvaluator")))
    with pytest.raises(FloatingPointError):
        train("exp/diverged", epoch=20, optimizer=dict(type="SGD", lr=300))
    assert main(["report", "exp"]) == 0
    show(browser, "report.html", width)

    browser.find_element("id", "filter").send_keys("val/loss")
    charts = browser.find_elements("css selector", "figure.chart")
    assert [chart.get_attribute("data-tag") for chart in charts if chart.is_displayed()] == ["val/loss"]


@pytest.mark.parametrize("width", WIDTHS)
def test_the_page_of_a_step(browser, width):
    assert main(["inspect", "digits/point_cls", "--loss", "--options", "batch_size=6", "-o", "step.html"]) == 0
    show(browser, "step.html", width)

    losses = [float(element.text.split()[1]) for element in browser.find_elements("css selector", ".loss")]
    assert len(losses) == 6
    assert losses == sorted(losses, reverse=True)
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")
