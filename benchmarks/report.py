"""Times the HTML report in Chromium, or takes its screenshot. Needs playwright, and Chromium on the PATH or its own.

python benchmarks/report.py TAGGED.jsonl [--records 5000 50000]
python benchmarks/report.py TAGGED.jsonl --screenshot docs/report.png

TAGGED.jsonl is the output of `tag`. For timing, its records are repeated under new ids.
"""

import argparse
import itertools
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright

from pico_ray.formats.readers import read_records
from pico_ray.formats.writers import Output
from pico_ray.formats.writers.tags import split_tags

# From the action until the frame after the list has been redrawn.
TIMED = """async ([selector, text]) => {
  const node = document.querySelector(selector), started = performance.now();
  const drawn = new Promise((done) => new MutationObserver(done).observe(document.querySelector("#list"), {childList: true}));
  if (text) {
    node.value = text;
    node.dispatchEvent(new Event("input"));
  } else node.click();
  await drawn;
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return (performance.now() - started) / 1000;
}"""  # noqa: E501
ACTIONS = {
    "tick a concept": ("aside section input", ""),
    "choose a cell": ("#map td button", ""),
    "clear": ("#clear", ""),
    "search a common word": ("#search", "patients"),
    "search an absent word": ("#search", "zygomycosis"),
}


def write(entries, path):
    output = Output(str(path), False)
    with output.claimed():
        output.write(entries)
    return path


def measure(page, path):
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")

    def cpu():
        """Seconds that the page's main thread has computed, which other programs on the machine do not lengthen."""
        return next(m["value"] for m in session.send("Performance.getMetrics")["metrics"] if m["name"] == "ThreadTime")

    started = time.perf_counter()
    page.goto(path.as_uri())
    page.wait_for_selector("article")
    print(f"  {path.stat().st_size / 1e6:.0f} MB, open {time.perf_counter() - started:.2f} s ({cpu():.2f} s of CPU)")
    for name, action in ACTIONS.items():
        before, seconds = cpu(), page.evaluate(TIMED, action)
        print(f"  {name} {seconds:.3f} s ({cpu() - before:.3f} s of CPU): {page.inner_text('#count')}")
    page.evaluate(TIMED, ACTIONS["clear"])
    started = time.perf_counter()
    with page.expect_download():
        page.click("[data-format=ris]")
    print(f"  export all as RIS {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tagged")
    parser.add_argument("--records", type=int, nargs="+", default=[5000, 50_000])
    parser.add_argument("--screenshot", help="save a picture here, with the map's first cell chosen, and time nothing")
    options = parser.parse_args()
    entries = list(map(split_tags, read_records([options.tagged])))
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(viewport={"width": 1400, "height": 900}, offline=True)
        context.set_default_timeout(180_000)
        context.on("weberror", lambda event: print(event.error))
        if options.screenshot:
            page = context.new_page()
            page.goto(write(entries, Path(folder, "search-results.html")).as_uri())
            page.evaluate(TIMED, ACTIONS["choose a cell"])
            page.screenshot(path=options.screenshot)
        for count in () if options.screenshot else options.records:
            pairs = zip(range(count), itertools.cycle(entries))
            copies = (entry._replace(record=replace(entry.record, id=str(number))) for number, entry in pairs)
            print(f"{count:,} records")
            with context.new_page() as page:
                measure(page, write(copies, Path(folder, f"{count}.html")))
