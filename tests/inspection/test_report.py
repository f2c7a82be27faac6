import re
import shutil
import subprocess

import pytest

HOSTILE = '</script><img src=x onerror="document.title=1">'
JOB = f"""
from mrtree import Job, reducers

def mapper(value):
    if value == {HOSTILE!r}:
        raise ValueError(value)
    yield {HOSTILE!r} if int(value) % 4 else "rare", value

job = Job(mapper, reducers.collect, each="value")
"""
# Runs after the page's own script: what each canvas holds, what the tooltip says, and any error.
PROBE = """<script>
const canvases = [...document.querySelectorAll("canvas")];
const pixels = (it) => it.getContext("2d").getImageData(0, 0, it.width, it.height).data;
const colours = (it) => new Set(new Uint32Array(pixels(it).buffer));
const box = canvases[0].getBoundingClientRect();
canvases[0].dispatchEvent(new MouseEvent("mousemove", {clientX: box.x + 9, clientY: box.y + 9}));
document.body.dataset.seen = [canvases.filter((it) => colours(it).size > 3).length, document.images.length];
</script>"""
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_draws_forty_thousand_inputs_and_users_text_stays_text(mr):
    mr.write("job.py", JOB)
    mr.write("values", "\n".join([HOSTILE, *map(str, range(40_000))]))
    mr("run", "job.py", "-m", "values", "--leaf-size", 40, "--name", "job", code=3)
    mr("report", "job", "-o", "report.html")
    page = (mr.folder / "report.html").read_text()
    assert len(page) < 400_000 and not re.search(r"""(src|href)=["']|url\(""", page)
    probed = mr.write("probed.html", (page + PROBE).encode())
    offline = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
    options = "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={mr.folder}/profile", *offline
    dom = subprocess.run(
        [CHROMIUM, *options, "--dump-dom", probed.as_uri()], capture_output=True, text=True
    ).stdout
    assert 'data-seen="2,0"' in dom and "<title>job · mrtree</title>" in dom
    tip = re.search(r'<div id="tip"[^>]*>(.*?)</div>', dom, re.DOTALL)[1]
    assert tip.startswith("/  failed\n40,001 items") and "&lt;/script&gt;&lt;img" in tip
    assert "ValueError: &lt;/script&gt;" in dom and "30,000" in dom.split("Largest keys")[1]


def test_a_report_of_a_rerun_and_of_a_shell_job(mr):
    mr.write("a", "x y y")
    for _ in range(2):
        mr("run", "wordcount", "a", "--name", "words", "--engine", "inline")
    page = mr("report", "words", "-o", "/dev/stdout").stdout
    assert "<dt>reused</dt><dd>1</dd>" in page and page.index(">y<") < page.index(">x<")
    mr("run", "--map", "cat", "a", "--name", "shell", "--engine", "inline")
    assert "x y y" in mr("report", "shell", "-o", "/dev/stdout").stdout
