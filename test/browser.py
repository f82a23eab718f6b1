"""A page in a real browser, on a screen of a given width."""

import json
import os
import re
import shutil
import subprocess

import pytest

# Runs in the page. `probe` is the test's own, and may wait.
_SPY = """<script>
const errors = [], pause = () => new Promise(done => setTimeout(done, 300));
const all = selector => [...document.querySelectorAll(selector)];
addEventListener("error", event => errors.push(event.message));
addEventListener("securitypolicyviolation", event => errors.push(event.blockedURI));
addEventListener("load", async () => {
  await pause();
  const root = document.documentElement, seen = {errors, title: document.title, text: document.body.innerText,
    width: innerWidth, overflow: root.scrollWidth - root.clientWidth};
  try { Object.assign(seen, await probe()); } catch (error) { errors.push(String(error)); }
  parent.postMessage(JSON.stringify(seen), "*");
});
async function probe() { %s }
</script>"""
# A window cannot be made as narrow as a phone, but a frame can.
_SCREEN = """<iframe src="spied.html" width="%d" height="900"></iframe><script>
onmessage = event => document.documentElement.innerHTML = `<pre>${[...new TextEncoder().encode(event.data)]}</pre>`;
</script>"""


def open_in_browser(html, folder, width, probe):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if browser is None:
        pytest.skip("no chromium on PATH")
    (folder / "spied.html").write_text(html.replace("<title>", _SPY % probe + "<title>", 1), "utf-8")
    (folder / "screen.html").write_text(_SCREEN % width)
    flags = [
        *("--headless", "--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--disable-dev-shm-usage"),
        *("--no-first-run", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
        *("--disable-sync", f"--user-data-dir={folder / 'profile'}", "--virtual-time-budget=5000", "--dump-dom"),
        *("--window-size=1280,1000", *(["--no-sandbox"] if os.geteuid() == 0 else [])),
    ]
    page = (folder / "screen.html").as_uri()
    dom = subprocess.run([browser, *flags, page], capture_output=True, text=True, timeout=240).stdout
    seen = json.loads(bytes(map(int, re.search(r"<pre>([\d,]+)</pre>", dom)[1].split(","))))
    assert (seen["errors"], seen["width"], seen["overflow"]) == ([], width, 0)
    return seen
