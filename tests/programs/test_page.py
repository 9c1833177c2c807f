"""The report's page, in headless Chromium."""

import importlib.util
import pathlib
import shutil

import pytest
from command import DATA, ferry, on_host, row, write

pytestmark = on_host

LOWEST_CONTRAST = """() => {
  const light = (colour) => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map((value) => (value / 255) ** 2.2);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const paper = light(getComputedStyle(document.body).backgroundColor);
  return Math.min(...[...document.body.querySelectorAll("*")].map((element) => {
    const style = getComputedStyle(element);
    const ink = light(element.tagName == "text" ? style.fill : style.color);
    return Math.max(ink / paper, paper / ink);
  }));
}"""


@pytest.fixture
def show(needs):
    chromium = needs(shutil.which("chromium"), "Chromium")
    needs(importlib.util.find_spec("playwright"), "Playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)

        def page_of(*files, **options):
            ferry("report", *files, "-o", "out.html")
            page = browser.new_page(offline=True, **options)
            requests, complaints = [], []
            page.on("request", lambda request: requests.append(request.url))
            page.on("console", lambda message: complaints.append(message.text))
            page.goto(pathlib.Path("out.html").resolve().as_uri())
            assert (len(requests), complaints) == (1, [])
            return page

        yield page_of


def test_a_real_run_reads_well_everywhere(show):
    papers = set()
    for scheme, width in [("light", 1200), ("dark", 360)]:
        files = DATA / "bench-all.json", DATA / "trace-waste.json"
        page = show(*files, color_scheme=scheme, viewport={"width": width, "height": 700})
        assert page.locator("body > :first-child h1").inner_text() == "Healthy"
        assert page.locator("h3").all_inner_texts()[:5] == [
            "The memory hierarchy",
            "Speed against size",
            "Latency steps",
            "Health",
            "All results",
        ]
        assert (page.locator(".level").count(), page.locator("polyline").count()) == (11, 7)
        assert "pageable-copies" in page.locator("ol").inner_text()
        page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5
        papers.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(papers) == 2


def test_names_stay_text_and_a_cpu_is_labelled(show):
    name = "<img src=x><script>document.title='run'</script>&amp;"
    finding = {"id": name, "subject": name, "evidence": name, "remedy": name}
    doctor = {"findings": [finding], "readings": [{"subject": name}]}
    trace = {"command": name, "findings": [{"id": name, "site": name}]}
    write("a", [row(name, suite=name, unit=name)], name, name, "host", doctor=doctor, trace=trace)
    page = show("a", "a")
    assert page.locator("img, script").count() == 0
    assert page.locator("h2").first.inner_text() == name
    assert "a CPU's" in page.locator(".cpu").first.inner_text()
