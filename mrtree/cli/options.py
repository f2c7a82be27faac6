"""Every option that commands share, declared once, in the order and the sections of --help.

An option's name is a field of `mrtree.options.Options`, unless `running` handles the option itself. This
module is loaded before anything else starts, so it imports nothing.
"""


class Option:
    """One option. Its `spelling` is its flags, and then the name of its value if it takes one."""

    def __init__(self, spelling: str, help: str, repeats: bool = False) -> None:
        words = spelling.split()
        self.flags = [word for word in words if word.startswith("-")]
        self.metavar = None if words[-1].startswith("-") else words[-1]
        self.name = self.flags[-1].lstrip("-").replace("-", "_")
        self.help, self.repeats = help, repeats


SECTIONS = {
    "The job": [
        Option("--set NAME=VALUE", "Set a parameter of the job. May be repeated.", repeats=True),
        Option("--each file|line|record|chunk|value|arrow", "What the mapper gets in each call."),
        Option("--batch N", "Give the mapper lists of up to N arguments, or N rows with --each arrow."),
    ],
    "Shell commands, in place of JOB": [
        Option(
            "--map CMD",
            "Run CMD for each input, with {} {.} {/} {//} {/.} {#} {%} and ::: as in GNU parallel. "
            "With no placeholder, the input is on stdin.",
        ),
        Option("--combine CMD", "Pipe each call's key<TAB>value lines, sorted, through CMD."),
        Option(
            "--reduce NAME|CMD", "A built-in reducer such as sum, or a command that reads the sorted lines."
        ),
        Option("--merge CMD", "Merge the files {in} into one, on stdout or in {out}, as a tree."),
    ],
    "Choosing inputs": [
        Option("--include GLOB", "Take only the files that match. May be repeated.", repeats=True),
        Option("--exclude GLOB", "Leave out the files that match. May be repeated.", repeats=True),
        Option("--hidden", "Take hidden files and folders too."),
        Option("--members", "Take each file inside a zip or tar archive as an input."),
        Option(
            "-m --manifest FILE",
            "Read the inputs from FILE: one path a line, or CSV or JSON with a path column. - is stdin.",
        ),
        Option("-0 --null", "The manifest's paths are separated by NUL, as from find -print0."),
        Option("--root DIR", "The folder that the manifest's relative paths start from."),
        Option("--limit N", "Try the job on the first N inputs. The full job's stored work is not changed."),
        Option("--allow-empty", "Succeed when there are no inputs."),
    ],
    "Reading text and tables": [
        Option("--encoding NAME", "The inputs' text encoding, such as cp1252. Default: UTF-8."),
        Option("--delimiter CHAR", "The character between cells, such as ';' or tab. Default: detected."),
        Option("--header", "The first row is the header."),
        Option("--no-header", "The first row is data. The columns are named 1, 2, ... or by --names."),
        Option("--names A,B,C", "Name the columns. With --header, replace the header's names."),
        Option("--quote CHAR|none", "The character that quotes a cell, or none."),
        Option("--escape CHAR", "The character that escapes the next one, such as a backslash."),
        Option("--comment PREFIX", "Leave out the lines that start with PREFIX."),
        Option("--skip N", "Leave out N lines above the header."),
        Option("--columns A,B", "Read only these columns."),
        Option("--sheet NAME", "The sheet to read from a workbook."),
    ],
    "Output": [
        Option(
            "-o --output FILE",
            "Write to this file or URL, in the format of its suffix, such as .csv, .jsonl.gz or .parquet. "
            "With {shard} in the name, write numbered files. Default: stdout.",
        ),
        Option("--format NAME", "jsonl, json, csv, tsv, txt, md, pkl or parquet."),
        Option("--top N", "Write only the N largest values."),
        Option("--shard-size SIZE", "The size of each {shard} file before compression, such as 256M."),
        Option(
            "--map-output PATTERN",
            "Write one file for each input, such as 'clean/{rel}'. "
            "For a command, the file is its stdout or its {out}.",
        ),
        Option("--prune", "Remove the --map-output files that this job wrote for inputs that are gone."),
        Option("--stream", "Print each result as soon as all before it are done. For a job with no reducer."),
        Option(
            "--raw-cells", "Do not put ' before CSV and TSV cells that a spreadsheet would run as formulas."
        ),
    ],
    "Failures and limits": [
        Option("--retries N", "Try a call up to N more times after an exception or a time-out."),
        Option("--timeout TIME", "Fail a call that takes longer than this, such as 30s or 5m."),
        Option("--memory SIZE", "Fail an input that takes a worker past this much memory, such as 2G."),
        Option("--tolerate N|P%", "Skip up to this many failed calls, and still succeed."),
        Option("--allow-incomplete", "Write the output even if inputs failed. The exit code stays 3."),
    ],
    "Workers": [
        Option("-j --workers N", "The number of worker processes. Default: one for each available core."),
        Option("--concurrency N", "Calls in progress at once in the whole job, for mappers that wait."),
        Option("--rate N/TIME", "Start calls no faster than this in the whole job, such as 10/s or 600/min."),
        Option(
            "--engine local|inline|dask", "Where calls run. inline is this process, where breakpoint() works."
        ),
        Option("--address URL", "The address of the Dask scheduler."),
    ],
    "Reusing work": [
        Option("--dry-run", "Print what would run and why. Store nothing, and write no output."),
        Option("--watch", "Run again whenever the inputs or the job's code change."),
        Option("--fresh", "Reuse nothing from earlier runs."),
        Option("--checksum", "Compare inputs by their content instead of their size and times."),
        Option(
            "--depends PATH", "Redo the work when this file or folder changes. May be repeated.", repeats=True
        ),
        Option(
            "--keep-done",
            "After a change of code, keep the finished work and run the rest with the new code.",
        ),
        Option("--name ID", "The id to store the job under. Default: made from the job and its inputs."),
        Option(
            "--state-dir DIR",
            "Where jobs are stored. Default: $MRTREE_STATE_DIR, or the user's state folder.",
        ),
    ],
    "Dividing the work": [
        Option("--split-size SIZE", "The size of the ranges that a large input is cut into."),
        Option(
            "--leaf-size N", "The most items in one leaf of the tree. Default: by the inputs' count and size."
        ),
        Option("--fan-in N", "The most results that one step of the tree combines. Default: 40."),
    ],
    "Language models": [
        Option("--model NAME", "A model that the server has, or a .gguf file."),
        Option("--api-base URL", "An OpenAI-compatible server. Default: $OPENAI_BASE_URL."),
        Option(
            "--model-option NAME=VALUE",
            "Add a field to each request, such as temperature=0. May be repeated.",
            repeats=True,
        ),
        Option("--context-tokens N", "The model's context window. Default: what the server reports."),
        Option("--price IN,OUT", "Dollars for a million input and output tokens, to show the cost."),
        Option("--budget USD", "Stop when this run reaches this cost. Needs --price. It can be resumed."),
        Option("--token-budget N", "Stop when this run reaches N tokens. It can be resumed."),
        Option(
            "--reader EXT=CMD",
            "Get the text of each .EXT document from CMD, as in 'png=tesseract {} -'. May be repeated.",
            repeats=True,
        ),
    ],
    "Progress and help": [
        Option(
            "--progress tree|plain|json|none",
            "What to show on stderr. Default: tree on a terminal, else plain.",
        ),
        Option("-q --quiet", "Print nothing on stderr but errors and failures."),
    ],
}
OPTIONS = {option.name: option for section in SECTIONS.values() for option in section}
RUN_OPTIONS = tuple(name for name in OPTIONS if name != "keep_done")
