import base64
import gzip
import json
import os
import shutil

import lxml.html
import pytest
from playwright import sync_api as playwright

from pico_ray.formats.convert import convert_records
from pico_ray.formats.writers import Output
from pico_ray.formats.writers.tags import Selection
from pico_ray.records import parse_record

MARKUP = "</script><img src=x onerror=alert(1)><!--"


def row(id, text, **names):
    concepts = [{"aspect": aspect, "id": name, "name": name, "score": 0.5} for aspect, name in names.items()]
    start = text.index("cough")
    spans = [{"aspect": "outcome", "start": start, "end": start + 5, "text": "cough", "score": 0.5}]
    return {"id": id, "text": text, "pico": {"concepts": concepts, "spans": spans}}


ROWS = [
    row("=1", f"😀 cough\n\n{MARKUP}", intervention="Honey", outcome="Cough"),
    row("2", "Night cough", intervention="Honey", outcome="Sleep"),
    row("3", "Dry cough", intervention=MARKUP, outcome="Cough"),
]


def convert(out, rows=ROWS):
    convert_records(map(parse_record, rows), Selection(), Output(str(out), False))
    return out


def test_the_page_holds_text_as_data_and_the_other_writers_output(tmp_path):
    page = lxml.html.parse(convert(tmp_path / "a.html"))
    assert not page.xpath("//*[@src or @href]")
    data = {script.get("class"): json.loads(script.text) for script in page.xpath("//script[@class]")}
    assert [record["text"] for record in data["records"]] == [row["text"] for row in ROWS]
    assert data["records"][0]["spans"] == [[2, 3, 8]]  # The emoji is two units of UTF-16.
    exports = json.loads(gzip.decompress(base64.b64decode(data["exports"])))
    for kind, start in {"jsonl": "", "ris": "", "csv": "\ufeff" + data["about"]["header"]}.items():
        assert (start + "".join(e[kind] for e in exports)).encode() == convert(tmp_path / f"a.{kind}").read_bytes()


def test_in_a_browser(tmp_path):
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.goto(convert(tmp_path / "a.html").as_uri())
        assert page.locator(".abstract").first.inner_text() == MARKUP
        assert page.locator("img").count() == 0
        assert page.locator("article mark").all_inner_texts() == ["cough"] * 3
        page.get_by_role("checkbox", name="Honey").check()
        assert page.inner_text("#count") == "2 of 3 records"
        assert page.locator("aside .outcome .number").all_inner_texts() == ["1", "1"]
        page.get_by_role("button", name="Honey and Cough").click()
        with page.expect_download() as download:
            page.get_by_role("button", name="CSV").click()
        assert download.value.path().read_bytes() == convert(tmp_path / "a.csv", ROWS[:1]).read_bytes()
        page.click("#clear")
        page.fill("#search", 'COUGH -night "dry cough"')
        playwright.expect(page.locator("#count")).to_have_text("1 of 3 records")
