import json
import re
from pathlib import Path

import pytest
from support.fake_model import marks
from support.model_jobs import docx, here, inline, local, pdf


def folder(**files):
    Path("d").mkdir(exist_ok=True)
    for name, content in files.items():
        Path("d", name.replace("_", ".")).write_bytes(
            content.encode() if isinstance(content, str) else content
        )


def many(count):
    folder(**{f"{at:03}_txt": f"m{at} is the mark" for at in range(count)})


def summarize(*options):
    done = inline("d", "-o", "report.md", *options, job="summarize")
    assert done.code == 0, done.err
    return Path("report.md").read_text()


def citing(call):
    """The marks, and the first and last source that the prompt cites."""
    cited = re.findall(r"\[d/.*?\]", call.prompt)
    return " ".join([call.usual(), *dict.fromkeys(cited[:1] + cited[-1:])])


def test_every_format_reaches_the_model(model):
    folder(
        a_txt="m0",
        b_md="# m1",
        c_PDF=pdf("m2", "m3"),
        d_docx=docx("m4", "m5"),
        e_html="<title>m6</title><script>m99</script><style>m98</style><table><tr><td>m7</table>",
    )
    model.reply = citing
    report = summarize("--set", "question=Which {{ marks }}?")
    assert report == "m0-7 [`d/a.txt`] [`d/e.html`]\n\n---\n\nDepth 2. Covers 5 documents, and cites 2.\n"
    assert all("Which {{ marks }}?" in call.prompt for call in model.calls)


@pytest.mark.parametrize("options", [(), ("--context-tokens", 1000)], ids=["learned", "given"])
def test_a_long_document_is_read_whole_in_parts(model, options):
    text = "".join(f"Paragraph m{at} has several more words in it.\n\n" for at in range(300))
    folder(long_txt=text)
    model.window = 1000
    report = summarize(*options)
    assert marks(report) == set(range(300)) and "Covers 1 document," in report
    parts = [re.search(r'">\n(.*)\n</document>', call.prompt, re.DOTALL) for call in model.paid]
    assert "".join(sorted((part[1] for part in parts if part), key=lambda part: min(marks(part)))) == text


def test_a_tree_covers_every_document_and_a_new_one_costs_few_calls(model):
    many(150)
    model.reply = citing
    report = summarize("--context-tokens", 1000)
    assert report.startswith("m0-149 [`d/000.txt`] [`d/149.txt`]") and "Depth 3. Covers 150" in report
    assert json.loads(here("status", "job", "--json").out)["depth"] == 3
    model.taken()
    folder(**{"070a_txt": "m150"})
    assert summarize("--context-tokens", 1000).startswith("m0-150 ") and len(model.taken()) <= 6
    chain = here("why", "job", "d/070a.txt").out.splitlines()[-4:]
    assert [line.strip(" └─").split(":")[0].split(", of")[0] for line in chain] == [
        *("report, level 2", "report, level 1", "notes", "d/070a.txt")
    ]


def test_documents_without_text_are_named_failures(model):
    folder(
        good_txt="m0", scan_pdf=pdf(None), cut_pdf=pdf("x")[:40], empty_md=" \n", bad_docx="no", photo_png="x"
    )
    done = local("d", "-o", "report.md", job="summarize")
    assert done.code == 3 and not Path("report.md").exists() and len(model.calls) == 1
    failures = json.loads(here("status", "job", "--json").out)["failures"]
    assert {failure["input"]: failure["error"][:17] for failure in failures} == {
        "d/scan.pdf": "no text: it is a ",
        "d/cut.pdf": "not a PDF that ca",
        "d/empty.md": "no text",
        "d/bad.docx": "not a DOCX that c",
        "d/photo.png": ".png is not read,",
    }
    assert here("resume", "job", "--tolerate", 5).code == 0
    assert "Covers 1 document," in Path("report.md").read_text()


def test_scanned_pages_are_reported():
    folder(mixed_pdf=pdf("m0", None))
    assert "Scanned pages were not read, in 1 document: `d/mixed.pdf`." in summarize()


def test_an_invented_citation_is_asked_about(model):
    many(2)
    model.reply = lambda call: "True [001.txt]" if "not one of" in call.text else "False [d/ghost.txt]"
    assert summarize().startswith("True [`d/001.txt`]\n")


def test_an_invented_citation_that_stays_is_struck_out_and_counted(model):
    many(2)
    model.reply = lambda call: "A [d/000.txt] B [d/ghost.txt]"
    report = summarize()
    assert report.startswith("A [`d/000.txt`] B [unknown source]") and "1 citation of no input" in report


def test_a_file_name_stays_text_in_the_report(model):
    folder(**{"[a](b) <i>`x`, 5%_md": "m0"})
    model.reply = citing
    assert summarize().startswith("m0 [`` d/[a](b) <i>`x`, 5%.md ``]\n")


def test_dry_run_counts_the_notes_and_the_report(model):
    many(12)
    out = inline("d", "--dry-run", job="summarize").out
    assert re.search(r"notes +12 ", out) and re.search(r"report, level 1 +1 ", out) and not model.calls
