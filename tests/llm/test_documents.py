"""Every part of a document reaches the model, or the document fails by name."""

import base64
import io
import zipfile
from email.message import EmailMessage
from pathlib import Path

import openpyxl
import pptx
import pytest
from support.fake_model import marks
from support.model_jobs import docx, folder, inline, local, mapper, pdf, run, summarize, zipped

from mrtree import File
from mrtree.errors import CallError
from mrtree.llm.client import ModelClient
from mrtree.llm.documents import DocumentReader
from mrtree.options import Options

OFFICE = "http://schemas.openxmlformats.org"


def read(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return DocumentReader(ModelClient(Options())).read(File(name))


def message(text="café m0", charset="iso-8859-1", cte="quoted-printable"):
    mail = EmailMessage()
    mail["From"], mail["Subject"] = "Zoë <zoe@example.com>", "Fähre m1"
    mail.set_content(text, charset=charset, cte=cte)
    return mail


def test_mail_is_decoded_and_its_attachments_are_named():
    mail = message(cte="base64")
    mail.add_alternative("<p>café <b>m0</b> m2</p><script>m99</script>", subtype="html")
    mail.add_attachment(b"m98", maintype="application", subtype="pdf", filename="Rechnung März.pdf")
    mail.add_attachment(message("m3"))
    for name in "a.eml", "1700000000.M1.host":
        text, _, attachments = read(name, mail.as_bytes())
        assert marks(text) == {0, 1, 2, 3} and attachments == 1
        assert all(it in text for it in ("café **m0**", "Zoë", "Fähre", "Rechnung März.pdf"))


def test_every_message_of_an_mbox_is_read():
    bodies = "café m0\n>From here on m2\n", "From the pier m3\n"
    box = b"".join(b"From zoe Mon Mar 10 09:00:00 2025\n%b\n" % message(it).as_bytes() for it in bodies)
    text = read("a.mbox", box).text
    assert marks(text) == {0, 1, 2, 3} and text.count("Subject:") == 2 and "café m0\nFrom here" in text


def test_rtf_is_read_in_its_code_page_with_its_header_and_footnotes():
    rtf = (
        rb"{\rtf1\ansi\ansicpg1251{\fonttbl{\f0 Arial;}}{\header m1\par}\pard \'e4" + b"\xe0"
        rb" {\b m0}{\footnote m2} \u-10179?\u-8704?\par}"
    )
    for name in "a.rtf", "a.doc":
        text = read(name, rtf).text
        assert marks(text) == {0, 1, 2} and "да m0" in text and "😀" in text and "Arial" not in text


def test_a_docx_has_its_headers_footers_and_comments():
    def part(root, inner):
        return f'<w:{root} xmlns:w="{OFFICE}/wordprocessingml/2006/main">{inner}</w:{root}>'

    def words(text):
        return f"<w:p><w:r><w:t>{text[0]}</w:t></w:r><w:r><w:t>{text[1:]}</w:t></w:r></w:p>"

    with zipfile.ZipFile(data := io.BytesIO(docx("m0", "m1")), "a") as archive:
        archive.writestr("word/header1.xml", part("hdr", words("m2")))
        archive.writestr("word/footer2.xml", part("ftr", words("m3")))
        comment = f'<w:comment w:id="0" w:author="Ann">{words("m4")}</w:comment>'
        archive.writestr("word/comments.xml", part("comments", comment))
    text = read("a.docx", data.getvalue()).text
    assert marks(text) == set(range(5)) and "Comment by Ann: m4" in text and "Page header: m2" in text


def test_slides_have_their_tables_groups_and_notes():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[1])
    slide.shapes.title.text = "m0"
    slide.shapes.add_table(1, 2, 0, 0, 99, 99).table.cell(0, 1).text = "m1"
    slide.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text_frame.text = "m2"
    slide.notes_slide.notes_text_frame.text = "m3"
    deck.save(data := io.BytesIO())
    assert marks(read("a.pptx", data.getvalue()).text) == {0, 1, 2, 3}


def test_every_sheet_of_a_workbook_is_read():
    main, links = f'xmlns="{OFFICE}/spreadsheetml/2006/main"', f"{OFFICE}/officeDocument/2006/relationships"
    sheets = "".join(f'<sheet name="S{n}" sheetId="{n}" r:id="r{n}"/>' for n in (1, 2))
    targets = "".join(f'<Relationship Id="r{n}" Type="{links}/worksheet" Target="s{n}.xml"/>' for n in (1, 2))
    row = '<row r="1"><c r="A1" t="inlineStr"><is><t>a, m{}</t></is></c><c r="B1"><v>7</v></c></row>'
    files = {
        "_rels/.rels": f'<Relationships><Relationship Id="r" Type="{links}/officeDocument" '
        'Target="xl/workbook.xml"/></Relationships>',
        "xl/workbook.xml": f'<workbook {main} xmlns:r="{links}"><sheets>{sheets}</sheets></workbook>',
        "xl/_rels/workbook.xml.rels": f"<Relationships>{targets}</Relationships>",
        **{
            f"xl/s{n}.xml": f"<worksheet {main}><sheetData>{row.format(n)}</sheetData></worksheet>"
            for n in (1, 2)
        },
    }
    assert read("a.xlsx", zipped(files)).text == '# Sheet S1\n"a, m1",7\n\n# Sheet S2\n"a, m2",7'


def test_a_pdf_has_its_form_values_and_comments_and_whole_words():
    widget = b"<</Subtype/Widget/FT/Tx/T(cause)/V(m1)/Rect[0 0 9 9]>>"
    note = b"<</Subtype/Text/Contents(m2)/Rect[0 0 9 9]>>"
    data = pdf("m0 and a cancel-) Tj 0 -14 Td (lation", annotations=widget + note)
    for name in "a.pdf", "download":
        assert read(name, data).text == "m0 and a cancellation\nForm field cause: m1\nComment: m2"


@pytest.mark.parametrize(
    "page",
    [
        '<meta charset="windows-1252"><p>café €'.encode("cp1252"),
        '<meta http-equiv="Content-Type" content="text/html; charset=ISO-8859-1"><p>café €'.encode("cp1252"),
        '<meta charset="iso-8859-1"><p>café €'.encode("utf-8-sig"),
        "<p>café €".encode("utf-16"),
        "<div>" * 3000 + "<script>x</script>café €",
    ],
    ids=["charset", "http-equiv", "mark wins", "utf-16", "deep"],
)
def test_html_is_read_as_a_browser_would(page):
    assert read("a.html", page).text.strip() == "café €"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.html", '<meta charset="klingon">x', "unknown charset"),
        ("a.html", b'<meta charset="utf-8">caf\xe9', "not in the charset that it declares"),
        ("a.eml", "Content-Type: multipart/encrypted; boundary=b\n\n--b\n\nx\n--b--\n", "encrypted"),
        ("a.eml", "Content-Type: multipart/mixed; boundary=b\n\ncut short", "boundary"),
        ("a.rtf", "plain", "not RTF"),
        ("a.rtf", r"{\rtf1 the start \} of", "cut off"),
        ("a.eml", b"Subject: x\n\ncaf\xe9", "no charset is given"),
        ("a.pptx", "plain", "not a PPTX"),
        ("a.xlsx", "plain", "not a spreadsheet"),
        ("a.msg", "plain", "--reader"),
    ],
)
def test_what_cannot_be_read_fails_with_its_cause(name, content, cause):
    with pytest.raises(CallError, match=cause):
        read(name, content)


def test_an_office_file_that_unzips_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("mrtree.llm.document_formats._LARGEST_UNZIPPED", 1 << 20)
    with pytest.raises(CallError, match="more than 1 MB"):
        read("a.docx", docx("x" * (2 << 20), ""))


def test_a_reader_runs_once_for_a_document_and_again_when_its_script_changes(model):
    folder(**{"a; $(touch hit)_PNG": "0m", "b_txt": "m1", "c_wav": "m2"})
    Path("ocr.sh").write_text('echo run >> runs; rev "$1"')
    readers = "--reader", "png=sh ocr.sh {}", "--reader", "wav=cat"
    assert "Not counted: 2 failures" in inline("d", "--dry-run", *readers, job="summarize").out
    assert summarize(*readers).startswith("m0-2") and summarize(*readers, "--set", "question=Why?")
    assert Path("runs").read_text() == "run\n" and not Path("hit").exists()
    Path("ocr.sh").write_text("echo m7")
    assert summarize(*readers).startswith("m1-2 m7")


def test_a_reader_that_fails_or_has_no_use_is_named():
    folder(a_png="x")
    done = inline("d", "--reader", "png=echo broken lens >&2; exit 4", job="summarize")
    assert done.code != 0 and "d/a.png" in done.err and "broken lens" in done.err
    done = run([{"text": "x"}], mapper(), options=("--reader", "png=cat"))
    assert done.code == 2 and "--reader" in done.err


def test_a_reader_that_hangs_fails_its_document_at_the_timeout():
    folder(a_png="x", b_txt="m1")
    done = local("d", "--reader", "png=sleep 600 | cat", "--timeout", 2, job="summarize")
    assert done.code == 3 and "d/a.png" in done.err and "--reader timed out after 2 s" in done.err


@pytest.mark.parametrize("name", ["report.md.gz", "report.parquet", "report.PDF"])
def test_markdown_is_not_written_under_the_name_of_a_binary_format(model, name):
    folder(a_txt="m1")
    done = inline("d", "-o", name, job="summarize")
    assert done.code == 2 and "is Markdown" in done.err and not model.calls


def word_file(body):
    spaces = f'xmlns:w="{OFFICE}/wordprocessingml/2006/main" xmlns:m="{OFFICE}/officeDocument/2006/math"'
    return zipped({"word/document.xml": f"<w:document {spaces}><w:body>{body}</w:body></w:document>"})


def test_a_docx_has_its_fields_moved_text_and_equations_or_fails():
    body = (
        '<w:p><w:fldSimple w:instr="MERGEFIELD a"><w:r><w:t>m0</w:t></w:r></w:fldSimple></w:p>'
        '<w:p><w:moveTo w:id="1"><w:r><w:t>m1</w:t></w:r></w:moveTo>'
        "<m:oMath><m:r><m:t>m2</m:t></m:r></m:oMath></w:p>"
    )
    assert marks(read("a.docx", word_file(body)).text) == {0, 1, 2}
    with pytest.raises(CallError, match="embeds another document"):
        read("a.docx", word_file(body + "<w:altChunk/>"))


def test_a_workbook_has_its_comments_and_the_formulas_that_were_never_computed():
    book = openpyxl.Workbook()
    book.active.append([1, "=IF(A1<2,3)"])
    book.active["A1"].comment = openpyxl.comments.Comment("m0", "Ann")
    book.save(data := io.BytesIO())
    text = read("a.xlsx", data.getvalue()).text
    assert "Comment on A1: m0" in text and "B1: =IF(A1<2,3)" in text


MULTIPART = "Subject: x\nContent-Type: multipart/{}; boundary=b\n\n--b\n{}\n--b\n{}\n--b--\n".format
FORWARDED = "Content-Type: message/rfc822\nContent-Transfer-Encoding: base64\n\n"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.html", '<input value="Ann"><select><option>a<option selected>b</select>', "[Ann] [ ] a [x] b"),
        ("a.html", "10<sup>3</sup> m<sup>2</sup>", "10^3 m2"),
        ("a.html", '<meta charset="gb2312">朱镕基'.encode("gbk"), "朱镕基"),
        ("a.html", '<meta charset="shift_jis">①'.encode("cp932"), "①"),
        ("a.rtf", r"{\rtf1 a {\shp{\*\shpinst{\sp{\sn name}{\sv 1}}{\shptxt box}}} b}", "a box b"),
        ("a.eml", MULTIPART("alternative", "\nplain", 'Content-Type: text/html\n\n<img src="a">'), "plain"),
        (
            "a.eml",
            MULTIPART("alternative", "\n\xe9", "Content-Type: text/html\n\ngood").encode("cp1252"),
            "good",
        ),
        ("a.mbox", "From a Mon Mar 10 09:00:00 2025\n\nhi\nFrom now until 12:30 shut\n", "until 12:30"),
        ("mail", MULTIPART("mixed", "\nsee", FORWARDED + base64.b64encode(b"\ninner").decode()), "inner"),
    ],
)
def test_text_that_a_library_leaves_out_is_read(name, content, expected):
    assert expected in " ".join(read(name, content).text.split())
