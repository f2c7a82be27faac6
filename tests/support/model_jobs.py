"""Writing and running model jobs in a scratch folder."""

import contextlib
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import yaml

EACH = "{% for row in inputs %}{{ row.text }}\n{% endfor %}"
MRTREE = [sys.executable, "-m", "mrtree"]


def documents(count, words=40, **fields):
    """Rows whose texts have the marks m0, m1, … Each of `fields` is a list to go round."""
    return [
        {"text": f"m{at} " + "some words " * (words // 2), **{k: v[at % len(v)] for k, v in fields.items()}}
        for at in range(count)
    ]


def mapper(**settings):
    usual = {"name": "read", "type": "map", "prompt": "Read {{ input.text }}"}
    return {**usual, "output": {"schema": {"note": "str"}}, **settings}


def reduce(**settings):
    usual = {"name": "sum", "type": "reduce", "reduce_key": "_all", "prompt": f"Sum up:\n{EACH}"}
    return {**usual, "output": {"schema": {"summary": "str"}}, **settings}


def write(rows, *operations, **top):
    Path("rows.json").write_text(json.dumps(rows))
    step = {"name": "step", "input": "rows", "operations": [operation["name"] for operation in operations]}
    pipeline = {
        "datasets": {"rows": {"type": "file", "path": "rows.json"}, **top.pop("datasets", {})},
        "operations": list(operations),
        "pipeline": {"steps": top.pop("steps", [step]), "output": {"type": "file", "path": "out.json"}},
    }
    Path("p.yaml").write_text(yaml.safe_dump(pipeline | top, sort_keys=False))


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.code == 0, self.err
        return json.loads(Path("out.json").read_text())

    @property
    def row(self):
        [row] = self.rows
        return row


def here(*arguments):
    """The command line, in this process."""
    from mrtree.cli.app import app

    out, err, code = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            app(list(map(str, arguments)), prog_name="mrtree")
        except SystemExit as exit:
            code = exit.code or 0
    out.flush()
    return Done(code, out.buffer.getvalue().decode(), err.getvalue())


def apart(*arguments):
    """The same in a process of its own."""
    done = subprocess.run([*MRTREE, *map(str, arguments)], capture_output=True, text=True)
    return Done(done.returncode, done.stdout, done.stderr)


def inline(*options, job="p.yaml"):
    """With no worker to start, which is quick. The first failure stops it."""
    return here("run", job, "--engine", "inline", "--name", "job", *options)


def local(*options, job="p.yaml"):
    return here("run", job, "-j", 1, "--name", "job", *options)


def run(rows, *operations, options=(), **top):
    write(rows, *operations, **top)
    return inline(*options)


def folder(**files):
    """Write files into d/. An underscore in a name stands for its dot."""
    Path("d").mkdir(exist_ok=True)
    for name, content in files.items():
        path = Path("d", name.replace("_", "."))
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def many(count):
    folder(**{f"{at:03}_txt": f"m{at} is the mark" for at in range(count)})


def summarize(*options):
    done = inline("d", "-o", "report.md", *options, job="summarize")
    assert done.code == 0, done.err
    return Path("report.md").read_text()


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def pdf(*pages, annotations=b""):
    """Each page is a line of text, or None for a picture."""
    picture = b"q 99 0 0 99 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID \x80 EI Q"
    font = b"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = b" ".join(b"%d 0 R" % (3 + 2 * at) for at in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Kids[%b]/Count %d>>" % (kids, len(pages))]
    for text in pages:
        drawn = picture if text is None else b"BT /F 12 Tf 20 700 Td (%b) Tj ET" % text.encode()
        page = b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]%b/Contents %d 0 R>>" % (
            font + b"/Annots[%b]" % annotations,
            len(objects) + 2,
        )
        objects += [page, b"<</Length %d>>stream\n%b\nendstream" % (len(drawn), drawn)]
    data, table = b"%PDF-1.4\n", b"0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    size = len(objects) + 1
    end = b"trailer<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n" % (size, len(data))
    return data + b"xref\n0 %d\n" % size + table + end


def docx(paragraph, cell):
    def text(words):
        return f"<w:p><w:r><w:t>{words}</w:t></w:r></w:p>"

    body = f"<w:body>{text(paragraph)}<w:tbl><w:tr><w:tc>{text(cell)}</w:tc></w:tr></w:tbl></w:body>"
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    return zipped({"word/document.xml": f'<w:document xmlns:w="{namespace}">{body}</w:document>'})
