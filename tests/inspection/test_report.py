"""The HTML report, as Chromium shows it, for each way that a job can end."""

import re
import shlex
import shutil
import signal

import pytest
from support.cli import Mrtree, wait_for
from support.fake_model import FakeModel

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = '</script><img src=x onerror="document.title=1">'
HOSTILE_JOB = f"""
from mrtree import Job, reducers

def mapper(value):
    if value == {HOSTILE!r}:
        raise ValueError(value)
    yield {HOSTILE!r} if int(value) % 4 else "rare", value

job = Job(mapper, reducers.collect, each="value")
"""
JOBS = """
import os, time
from mrtree import Job, reducers

def faulty(value):
    if value == "250":
        time.sleep(0.8)
        raise OSError("the odd one out")
    if value == "251":
        time.sleep(60)
    if 260 <= int(value) < 268:
        time.sleep(0.03)
    if int(value) < 300 and not 240 <= int(value) < 270 and int(value) >= 20:
        {}["date"]
    yield "n", 1

def gated(value):
    if value == "30" and os.path.exists("gate"):
        open("reached", "w").close()
        time.sleep(60)
    yield "n", 1

failing = Job(faulty, reducers.sum, each="value")
stopping = Job(gated, reducers.sum, each="value")
lines = Job(lambda line: [("n", int(line))], reducers.sum, each="line")
chunks = Job(lambda chunk: [("n", int(line)) for line in chunk.text.split()], reducers.sum, each="chunk")
names = Job(lambda value: [(value, f"name {value}")], reducers.first, each="value")
stats = Job(lambda value: [(int(value) % 3, int(value))], reducers.stats, each="value")
records = Job(lambda value: {"id": int(value), "tags": ["a", "b"]}, each="value", emits="records")
"""
# For each element with text of its own: the contrast between its colour and what is behind it.
LOW_CONTRAST = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((it) => it / 255)
    .map((it) => (it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4))
    .reduce((sum, it, at) => sum + it * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = (it) => getComputedStyle(it).backgroundColor.startsWith("rgba")
    ? behind(it.parentElement) : getComputedStyle(it).backgroundColor;
  return [...document.querySelectorAll("main *, footer")]
    .filter((it) => [...it.childNodes].some((node) => node.nodeType === 3 && node.data.trim()))
    .map((it) => [it.outerHTML.slice(0, 80), light(getComputedStyle(it).color) / light(behind(it))])
    .filter(([, ratio]) => Math.max(ratio, 1 / ratio) < 4.5);
}"""
CANVAS_COLOURS = """() => [...document.querySelectorAll("canvas")].map((it) =>
  new Set(new Uint32Array(it.getContext("2d").getImageData(0, 0, it.width, it.height).data.buffer)).size)"""


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    offline = ["--disable-background-networking", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", *offline])
        yield browser
        browser.close()


@pytest.fixture
def report(browser, mr: Mrtree):
    """A function that opens a job's report, after checking what must hold for every page."""
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    mr.write("jobs.py", JOBS)

    def opened(id="job"):
        mr("report", id, "-o", "report.html")
        page.goto((mr.folder / "report.html").as_uri())
        for scheme, width in ("dark", 360), ("light", 1100):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(LOW_CONTRAST) == []
        assert not errors and page.title() == f"{id} · mrtree"
        inputs = mr.status(id)["inputs"]
        assert f"{inputs['done']:,} of {inputs['total']:,} input" in section(page, "Outcome")
        return page

    yield opened
    page.close()


def headings(page):
    return page.locator("h2").all_inner_texts()


def section(page, title):
    return page.locator(f"section:has(> h2:text-is('{title}'))").inner_text()


def rows(page, title):
    found = page.locator(f"section:has(> h2:text-is('{title}')) tr").all_inner_texts()
    return [row.strip().split("\t") for row in found]


def listed(page, kind):
    return dict(it.split("\n", 1) for it in page.locator(f".{kind} > div").all_inner_texts())


def run(mr, job, *arguments, code=0):
    return mr("run", f"jobs.py:{job}", *arguments, "--name", "job", "-j", 2, code=code)


def test_the_page_draws_forty_thousand_inputs_and_users_text_stays_text(mr, report):
    mr.write("job.py", HOSTILE_JOB)
    mr.write("values", "\n".join([HOSTILE, *map(str, range(40_000))]))
    mr("run", "job.py", "-m", "values", "--leaf-size", 40, "--name", "job", code=3)
    page, html = report(), (mr.folder / "report.html").read_text()
    assert len(html) < 400_000 and not re.search(r"""(src|href)=["']|url\(""", html)
    assert [colours > 3 for colours in page.evaluate(CANVAS_COLOURS)] == [True, True]
    assert page.evaluate("document.images.length") == 0
    page.locator("canvas.tree").hover(position={"x": 9, "y": 9})
    tip = page.locator("#tip").inner_text()
    assert tip.startswith("/  failed\n40,001 items") and "</script><img" in tip
    assert "ValueError: </script>" in section(page, "Failures") and "30,000" in section(page, "Largest keys")


def test_a_failed_job_shows_each_kind_of_error_the_slow_calls_and_the_next_commands(mr, report):
    run(mr, "failing", *range(320), "--timeout", 2, code=3)
    page = report()
    facts = listed(page, "facts")
    assert re.match(r"\d{4}-\d\d-\d\d \d\d:", facts["Started"]) and facts["Folder"] == str(mr.folder)
    assert facts["Command"].startswith("mrtree run jobs.py:failing 0 1") and "320 inputs" in facts["Inputs"]
    assert "68 of 320 inputs done, 252 failed." in section(page, "Outcome")
    kinds = page.locator("summary").all_inner_texts()
    assert len(kinds) == 3 and kinds[0].startswith("250 \N{MULTIPLICATION SIGN} KeyError: 'date'")
    assert "the odd one out" in "".join(kinds[1:]) and page.locator("details pre").count() >= 2
    slowest = rows(page, "Slowest calls")[1:]
    assert slowest[0][::3] == ["251", "timed out"] and ["250", "failed"] in [row[::3] for row in slowest]
    assert {row[0] for row in slowest} >= set(map(str, range(260, 268)))
    show, resume = page.locator(".command code").all_inner_texts()
    assert resume == "mrtree resume job" and "KeyError" in mr(*shlex.split(show)[1:]).stdout


def test_an_interrupted_job_says_what_is_left_and_resume_reuses_just_what_was_saved(mr, report):
    mr.write("gate")
    process = mr.start("run", "jobs.py:stopping", *range(50), "--name", "job", "-j", 1, "--leaf-size", 8)
    wait_for((mr.folder / "reached").exists)
    assert "still running" in section(report(), "Outcome")
    process.send_signal(signal.SIGINT)
    saved = int(re.search(r"(\d+) of 50 inputs are saved", process.communicate()[1])[1])
    page = report()
    assert f"stopped before it finished. {saved} of 50 inputs done, {50 - saved} left." in section(
        page, "Outcome"
    )
    assert page.locator(".command code").all_inner_texts() == ["mrtree resume job", "mrtree show job /"]
    assert rows(page, "Slowest calls")[1][::3] == ["30", "unfinished"]
    assert set(headings(page)) <= {"Outcome", "Slowest calls", "Tree", "Workers"}
    (mr.folder / "gate").unlink()
    assert f"({saved} reused)" in mr("resume", "job").stderr
    assert listed(report(), "figures")["reused"] == str(saved)


def test_tolerated_failures_are_counted_as_skipped(mr, report):
    mr.write("numbers", "1\nx\n2\ny\n")
    run(mr, "lines", "numbers", "--tolerate", 2)
    page = report()
    figures = listed(page, "figures")
    assert figures["failures skipped"] == "2" and "failed" not in figures
    assert "2 failures tolerated" in section(page, "Outcome") and "numbers:4" in section(page, "Failures")


def test_a_tolerated_chunk_says_how_much_was_left_out(mr, report):
    mr.write("good", "1\n"), mr.write("bad", "1\n" * 2999 + "x\n")
    lost = "1 failure tolerated, leaving out 3,000 lines (5.9 KB)"
    assert lost in run(mr, "chunks", "good", "bad", "--tolerate", 1).stderr
    assert lost in mr("status", "job").stdout and lost in section(report(), "Outcome")


@pytest.mark.slow
def test_results_have_a_true_heading_and_the_terminals_columns(mr, report):
    run(mr, "names", *range(30))
    assert rows(report(), "First results")[1] == ["0", "name 0"]
    run(mr, "stats", *range(30))
    header, largest, *_ = rows(report(), "Largest results, by sum")
    assert largest[0] == "2" and dict(zip(header, largest, strict=True))["sum"] == "155"
    run(mr, "records", *range(3))
    assert rows(report(), "Results")[:2] == [["id", "tags"], ["0", '["a","b"]']]


@pytest.mark.slow
def test_a_report_of_a_rerun_and_of_a_shell_job(mr, report):
    mr.write("a", "x y y\n")
    for _ in range(2):
        mr("run", "wordcount", "a", "--name", "words", "--engine", "inline")
    page = report("words")
    assert listed(page, "figures")["reused"] == "1" and rows(page, "Largest results")[1:] == [
        ["y", "2"],
        ["x", "1"],
    ]
    assert not {"Workers", "Slowest calls", "Largest keys", "Failures"} & set(headings(page))
    mr("run", "--map", "cat", "a", "--name", "shell", "--engine", "inline")
    assert section(report("shell"), "Output").split("\n")[-1] == "x y y"


def test_a_dask_job_names_its_hosts(mr, report):
    pytest.importorskip("distributed")
    run(mr, "stats", *range(30), "--engine", "dask")
    page = report()
    (host,) = mr.status("job")["hosts"]
    assert listed(page, "facts")["Hosts"] == host == rows(page, "Workers")[1][0]


def test_a_model_job_shows_its_tokens_and_cost(mr, report):
    mr.write("docs/a.txt", "The ferry leaves at noon.")
    with FakeModel() as server:
        env = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none"}
        mr(
            "run",
            "summarize",
            "docs",
            "--model",
            "fake",
            "--price",
            "9,9",
            "--budget",
            2,
            "--name",
            "job",
            env=env,
        )
    page, counters = report(), mr.status("job")["counters"]
    figures = listed(page, "figures")
    assert figures["tokens"] == f"{counters['tokens']:,}" and counters["dollars"] > 0
    assert figures["cost"] == f"${counters['dollars']:.4f} of $2.00" and "Output" in headings(page)


def test_everything_can_be_reached_by_keyboard(mr, report):
    mr.write("numbers", "x\n")
    for number in range(12):
        mr.write(f"in/{number:02}", "1\n")
    run(mr, "lines", "in", "numbers", "--leaf-size", 2, "--fan-in", 3, code=3)
    page, reached = report(), []
    for _ in range(15):
        page.keyboard.press("Tab")
        reached.append(page.evaluate("document.activeElement.tagName"))
    assert {"BUTTON", "SUMMARY", "INPUT"} <= set(reached) and reached.count("CANVAS") >= 2

    def after(chart, *keys):
        for key in keys:
            page.locator(chart).press(key)
        return page.locator(f"{chart} + .selection").inner_text()

    assert after("canvas.tree", "ArrowDown", "ArrowRight").startswith("/1 ")
    whole = page.locator("canvas.tree").screenshot()
    after("canvas.tree", "Enter")
    assert page.locator("canvas.tree").screenshot() != whole
    assert after("canvas.tree", "Escape").startswith("/ failed")
    assert after("#timeline", "Home") != after("#timeline", "End")
    page.locator("button").first.press("Enter")
    assert page.evaluate("String(getSelection())").startswith("mrtree show job /")


def test_a_report_replaces_only_a_report(mr):
    mr.write("a", "x")
    mr("run", "wordcount", "a", "--name", "job", "-o", "words.csv", "--state-dir", "my state")
    command = "report", "job", "--state-dir", "my state", "-o"
    for _ in range(2):
        mr(*command, "page.html")
    for name in "words.csv", mr.write("index.html", "<!doctype html><title>Home</title>").name:
        before = (mr.folder / name).read_bytes()
        assert f"{name} exists and is not a report" in mr(*command, name, code=2).stderr
        assert (mr.folder / name).read_bytes() == before
    assert mr(*command, "-").stdout.startswith("<!doctype html>") and not (mr.folder / "-").exists()
