"""Reports render in a real browser, at the widths of a phone and of a desktop."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    assert executable, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


def render_and_check(browser, page_path, figure_count):
    """Assert that a standalone copy of the page is self-contained and legible; return its text."""
    url = shutil.copy(page_path, page_path.parents[1] / "standalone.html").as_uri()
    for width in (360, 1280):
        page = browser.new_page(viewport={"width": width, "height": 800})
        requested_urls = []
        console_messages = []
        page.on("request", lambda request, urls=requested_urls: urls.append(request.url))
        page.on("console", console_messages.append)
        page.goto(url)
        page.evaluate("document.querySelectorAll('details').forEach(item => item.open = true)")

        assert requested_urls == [url]
        assert console_messages == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        scales = page.evaluate(
            "[...document.images].map(image => image.width / image.naturalWidth)"
        )
        assert len(scales) == figure_count
        assert all(0.75 < scale < 1.5 for scale in scales)  # loaded, and its text is legible
    return page.inner_text("body")


@pytest.mark.parametrize("client_count", [4, 200])
def test_run_report_renders(runner, browser, client_count):
    results = runner.run("report=true", f"federation.clients={client_count}", "data.train_size=400")
    text = render_and_check(browser, runner.last_directory / "report.html", figure_count=5)
    assert f"All {client_count} clients" in text
    assert f"{results['final']['plain_accuracy']:.1%}" in text


def test_sweep_report_renders(runner, browser):
    overrides = runner.build_overrides("report=true", "strategy=fedavg,fedadam,krum", "seed=0,1")
    exit_code, output = runner.run_command("run", "-m", *overrides)
    assert exit_code == 1, output  # Krum needs more than two clients

    text = render_and_check(browser, runner.last_directory / "report.html", figure_count=2)
    for fragment in ("2 jobs did not finish", "FedAdam", "strategy=fedadam", "% ± "):
        assert fragment in text
