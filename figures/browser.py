"""A real browser, for the measurements that need one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hanet.edge.core.errors import HanetError, require


@contextmanager
def browser_tab() -> Iterator[Any]:
    require("dev")
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        raise HanetError("this measurement needs Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield browser.new_page(viewport={"width": 1440, "height": 900})
