"""Headless Chromium, for pages that the tests wrote or serve on loopback."""

import shutil
from contextlib import contextmanager

import pytest

_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def launch_chromium(allowed, **options):
    """Yield a page and a list of its errors.

    A request to a URL outside `allowed` is aborted and recorded as an error.
    """
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    problems = []

    def route_request(request):
        if request.request.url.startswith(allowed):
            return request.continue_()
        problems.append(f"requested {request.request.url}")
        return request.abort()

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=_CHROMIUM_FLAGS) as browser,
    ):
        page = browser.new_page(**options)
        page.route("**/*", route_request)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        yield page, problems
