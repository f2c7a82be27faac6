import json
import re
from pathlib import Path

import pytest
from support.fake_model import Choice, Error, marks
from support.model_jobs import docx, folder, here, inline, local, many, pdf, summarize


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


def test_the_report_names_what_it_leaves_out_as_that_changes():
    many(2)
    folder(blank_txt="", mail_eml="Content-Type: image/png; name=a.png\nSubject: m2\n\nx")
    assert local("d", "-o", "report.md", "--tolerate", 2, job="summarize").code == 0
    report = Path("report.md").read_text()
    assert "1 document left out:\n\n- `d/blank.txt`: `no text`" in report
    assert "Attachments were not read, in 1 document: `d/mail.eml`." in report
    folder(photo_png="x")
    assert "2 documents left out" in summarize("--tolerate", 2)


def test_a_report_that_cites_nothing_says_so():
    many(2)
    done = inline("d", job="summarize")
    assert "This report cites no document" in done.out and "cites no document" in done.err


def test_ordinary_brackets_are_not_citations(model):
    quoted = "[Node.js] [example.com](https://example.com/a.html) [12/03/2024] [setup.md](docs/setup.md)"
    folder(a_md=quoted)
    model.reply = lambda call: f"{quoted} [d/a.md]"
    assert summarize().startswith(f"{quoted} [`d/a.md`]\n") and len(model.calls) == 2


@pytest.mark.parametrize("prompt", ["<document", "Work from the notes", "<report>"])
def test_a_refusal_at_any_level_costs_only_its_documents(model, prompt):
    many(60)
    refusal = Error(403, "Your input was flagged") if prompt == "<document" else Choice({}, "content_filter")
    model.reply = lambda call: refusal if prompt in call.prompt and call.marks & {7, 41} else citing(call)
    done = local("d", "-o", "report.md", "--context-tokens", 600, job="summarize")
    assert done.code == 3 and "d/007.txt" in done.err and "d/041.txt" in done.err
    assert not Path("report.md").exists()
    report = summarize("--context-tokens", 600, "--tolerate", "4%")
    assert marks(report.split("---")[0]) == set(range(60)) - {7, 41}
    assert "- `d/007.txt`" in report and "2 documents left out" in report and "Covers 58" in report
    model.reply = citing
    assert summarize("--context-tokens", 600).startswith("m0-59 ")


def test_a_summary_for_each_file_or_folder_as_markdown_or_records(model):
    folder(
        **{"a/1_txt": "m0", "a/2_txt": "m1", "b/long_txt": "m2 " + "word " * 900 + "m3", "b/blank_txt": ""}
    )
    options = "--context-tokens", 1000, "--tolerate", 1
    report = summarize("--set", "by=file", "--set", "words=33", *options)
    assert report.startswith("# `d/a/1.txt`\n\nm0\n\n# `d/a/2.txt`\n\nm1\n\n# `d/b/long.txt`\n\nm2-3\n")
    assert "`d/b/blank.txt`: `no text`" in report
    assert all("at most 33 words" in call.prompt for call in model.taken())
    assert inline("d", "--set", "by=folder", "-o", "out.json", *options, job="summarize").code == 0
    rows = json.loads(Path("out.json").read_text())
    assert [(row["folder"], row["summary"].split()[0]) for row in rows] == [("d/a", "m0-1"), ("d/b", "m2-3")]
    assert ["blank.txt" in row["summary"] for row in rows] == [False, True]


def test_notes_can_go_to_a_cheaper_model_and_a_new_length_repeats_only_the_report(model):
    many(2)
    models = "--model", "large", "--set", "notes_model=small"
    summarize(*models)
    assert [call.body["model"] for call in model.taken()] == ["small", "small", "large"]
    summarize(*models, "--set", "words=77")
    assert ["at most 77 words" in call.prompt for call in model.taken()] == [True]


def test_a_folder_whose_report_failed_is_named_as_left_out(model):
    folder(**{"a/1_txt": "m0", "b/2_txt": "m1"})
    model.reply = lambda call: Error(400) if call.marks == {1} and not call.document else None
    report = summarize("--set", "by=folder", "--tolerate", 1)
    assert "1 document or folder left out" in report and "- `d/b`: " in report
