"""Parses shell text with tree-sitter-bash, and rewrites it into the script that bash runs.

There are two kinds of edit. A placeholder becomes a reference to its variable, quoted to suit its place.
Each producer in a pipeline is wrapped, so that `pipefail` does not count it as failed when its reader
has stopped reading. Only the coordinator imports this module; workers are sent the result.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from mrtree.errors import UsageError
from mrtree.shell import placeholders

SHELL = re.compile(r"(ba|da|z|k)?sh")
BUILTINS = frozenset(
    """. : [ alias bg bind break builtin caller cd command compgen complete compopt continue coproc declare
    dirs disown echo enable eval exec exit export false fc fg getopts hash help history jobs kill let local
    logout mapfile popd printf pushd pwd read readarray readonly return set shift shopt source suspend test
    time times trap true type typeset ulimit umask unalias unset wait""".split()  # noqa: SIM905
)
_SUBSTITUTIONS = ("command_substitution", "process_substitution")
_EXPANSIONS = ("simple_expansion", "expansion", "arithmetic_expansion", "brace_expression", *_SUBSTITUTIONS)
_QUOTES = {"raw_string": "'", "ansi_c_string": "$'", "string": '"', "heredoc_body": '"'}
# One character inside each kind of quote. The group is what is left of an escaped one.
_CHARACTER = {
    "": re.compile(rb"\\\n()|\\(.)|.", re.DOTALL),
    '"': re.compile(rb'\\\n()|\\([$`"\\])|.', re.DOTALL),
    "$'": re.compile(rb"\\(['\"\\])|.", re.DOTALL),
    "'": re.compile(rb".", re.DOTALL),
}
_CLOSED = re.compile(rb"""\\.|'[^']*'|"(\\.|[^"\\])*"\s*""", re.DOTALL)  # an escape, or a whole quoted part
_NUMERIC_TEST = re.compile(r"-(eq|ne|lt|le|gt|ge)")
_QUIET_GREP = re.compile(r"-[a-df-zA-Z]*q[a-zA-Z]*|--quiet|--silent")
_UNLESS_CUT_OFF = " ); exit $(($? == 141 ? 0 : $?)); } "  # 141 is 128 + SIGPIPE


class WordPart(NamedTuple):
    """One byte of a word after quote removal, or one whole expansion such as `$HOME`."""

    text: bytes
    start: int  # in the script
    stop: int
    quote: str  # the quote that it stands in: ', $', " or none
    expansion: Node | None = None


class Edit(NamedTuple):
    """A replacement for the bytes from `start` to `stop` of a script."""

    start: int
    stop: int
    text: str
    in_arithmetic: str = ""  # the placeholder that is replaced, if bash evaluates it as a number


def walk(node: Node) -> Iterator[Node]:
    """Yield a node and all the nodes below it, in the order of the text."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        stack += reversed(node.children)


def ancestors(node: Node | None) -> Iterator[Node]:
    """Yield a node and those that hold it, as far as the nearest `$( )`, in which quoting starts anew."""
    while node and node.type not in _SUBSTITUTIONS:
        yield node
        node = node.parent


def _statement(node: Node) -> Iterator[Node]:
    """Yield a node and those that hold it, up to the statement at the top level of the script."""
    while node.parent:
        yield node
        node = node.parent
    if node.is_error:
        yield node


class Script:
    """Shell text and its syntax tree. With `sources` None, braces are never placeholders."""

    def __init__(self, text: str, sources: int | None = None) -> None:
        self.source, self._sources = os.fsencode(text), sources
        pattern = os.fsencode(placeholders.pattern(sources or 0).pattern)
        found = () if sources is None else re.finditer(pattern, self.source)
        self.placeholders = {match.start(): match[0].decode() for match in found}
        self.root = Parser(Language(tree_sitter_bash.language())).parse(self._masked()).root_node

    def _masked(self) -> bytes:
        """Return text of the same length in which placeholders are plain words, as `{}` does not parse."""
        masked = bytearray(re.sub(rb"[\x80-\xff]", b"%", self.source))
        for start, placeholder in self.placeholders.items():
            follows_variable = re.search(rb"\$\w+\Z", masked[:start])
            masked[start : start + len(placeholder)] = (b"%" if follows_variable else b"_") * len(placeholder)
        return bytes(masked) + b"\n"

    def text(self, node: Node | None) -> str:
        """Return a node's text as it was written."""
        return os.fsdecode(self.source[node.start_byte : node.end_byte]) if node else ""

    def parts(self, word: Node) -> Iterator[WordPart]:
        """Yield what a word consists of, without its quotes."""
        start, stop, quote = word.start_byte, word.end_byte, _QUOTES.get(word.type, "")
        if word.type in _EXPANSIONS:
            yield WordPart(self.source[start:stop], start, stop, "", word)
        elif word.children and not quote:
            for child in word.children:
                yield from self.parts(child)
        else:
            start, stop = start + len(quote), stop - bool(quote)
            for child in (it for it in word.children if it.type in _EXPANSIONS):
                # The parser counts the spaces before an expansion as part of it.
                begins = child.end_byte - len(self.source[child.start_byte : child.end_byte].lstrip())
                yield from self._characters(start, begins, quote)
                yield WordPart(self.source[begins : child.end_byte], begins, child.end_byte, quote, child)
                start = child.end_byte
            yield from self._characters(start, stop, quote)

    def _characters(self, start: int, stop: int, quote: str) -> Iterator[WordPart]:
        for match in _CHARACTER[quote].finditer(self.source, start, stop):
            if character := match[match.lastindex or 0]:
                yield WordPart(character, *match.span(), quote)

    def unquoted(self, word: Node) -> str:
        return os.fsdecode(b"".join(part.text for part in self.parts(word)))

    def words(self, command: Node) -> list[Node]:
        """Return a simple command's name and arguments."""
        words = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
        for node in ancestors(command):
            # The parser takes the arguments that follow a redirection for more of its destinations.
            if node.type == "redirected_statement":
                for redirection in node.children_by_field_name("redirect") if words else ():
                    words += redirection.children_by_field_name("destination")[1:]
            if node.end_byte != command.end_byte:
                break
        return words

    def inner_script(self, command: Node) -> list[Node]:
        """Return the words that `eval`, `trap` or `sh -c` will parse as shell text, or else []."""
        words = self.words(command)
        texts = list(map(self.unquoted, words))
        if texts[:1] == ["eval"]:
            return words[1:]
        if texts[:1] == ["trap"]:
            return [it for it, text in zip(words[1:], texts[1:], strict=True) if text[:1] != "-"][:1]
        shell = next((at for at, it in enumerate(texts) if SHELL.fullmatch(os.path.basename(it))), len(texts))
        for at in range(shell + 1, len(texts)):
            if re.fullmatch(r"-[a-z]*c", texts[at]):
                return words[at + 1 + (texts[at + 1 : at + 2] == ["--"]) :][:1]
        return []

    def edits(self, pipefail: bool = True) -> list[Edit]:
        """Return every edit that makes this text the script to run."""
        edits: list[Edit] = []
        for node in walk(self.root):
            if node.type == "command" and (words := self.inner_script(node)):
                edits += self._inner_edits(words, pipefail and self.unquoted(self.words(node)[0]) == "eval")
            elif node.type in ("|", "|&") and pipefail and not any(it.has_error for it in _statement(node)):
                edits += self._producer_edits(node)
        replaced = {edit.start for edit in edits if edit.stop > edit.start}
        for start, placeholder in self.placeholders.items():
            if start not in replaced:
                edits += self._placeholder_edits(start, placeholder)
        return sorted(edits, key=lambda edit: edit[:2])

    def rewritten(self, edits: Sequence[Edit]) -> str:
        done, at = [], 0
        for edit in edits:
            done += [self.source[at : edit.start], edit.text.encode()]
            at = edit.stop
        return os.fsdecode(b"".join([*done, self.source[at:]]))

    def _placeholder_edits(self, start: int, placeholder: str) -> Iterator[Edit]:
        stop = start + len(placeholder)
        around = list(ancestors(self.root.descendant_for_byte_range(start, stop)))
        if around and around[0].type == "comment":
            return
        quote = self._quote_at(start, around)
        if quote and placeholder == "{in}":
            raise UsageError("{in} is several files, so it cannot stand inside quotes")
        is_number = any(self._is_arithmetic(node, start) for node in around)
        references = [f"${{{name}}}" for name in placeholders.variables(placeholder, self._sources or 0)]
        if quote != '"' and placeholder not in ("{#}", "{%}"):
            references = [f'"{reference}"' for reference in references]
        if quote in ("'", "$'"):
            references = [f"'{reference}{quote}" for reference in references]
        yield Edit(start, stop, " ".join(references), placeholder if is_number else "")

    def _quote_at(self, start: int, around: list[Node]) -> str:
        quote = ""
        for node in around:  # the outermost wins: in "${x:-'{}'}" the single quotes are only text
            if node.type == "heredoc_redirect":
                opening = next(child for child in node.children if child.type == "heredoc_start")
                if b"\n" not in self.source[opening.end_byte : start]:
                    continue
                if re.search(r"['\"\\]", self.text(opening)):
                    raise UsageError(
                        "a placeholder cannot stand in a here-document whose delimiter is quoted"
                    )
                return '"'
            if node.is_error and sum(it.type == '"' and it.start_byte < start for it in node.children) % 2:
                quote = '"'
            if node.type in ("regex", "extglob_pattern"):  # the parser does not look inside these
                before = re.sub(_CLOSED, b"", self.source[node.start_byte : start])
                quote = "".join(re.findall("['\"]", os.fsdecode(before))[:1])
            quote = _QUOTES.get(node.type, quote)
        return quote

    def _is_arithmetic(self, node: Node, start: int) -> bool:
        """Tell whether bash evaluates this place as an expression, which could run a command in a name."""
        match node.type:
            case "arithmetic_expansion":
                return True
            case "variable_name":  # as in ${text:{}:1}
                return node.parent is not None and node.parent.type == "expansion"
            case "compound_statement" | "c_style_for_statement":
                return any(child.type == "))" and child.start_byte > start for child in node.children)
            case "command":
                return self.text(node.child_by_field_name("name")) == "let"
            case "binary_expression" if _NUMERIC_TEST.fullmatch(
                self.text(node.child_by_field_name("operator"))
            ):
                return any(
                    it.type == "test_command" and it.children[0].type == "[[" for it in ancestors(node)
                )
        return False

    def _inner_edits(self, words: list[Node], pipefail: bool) -> Iterator[Edit]:
        """Edit the text that another shell will parse, so that it is that shell which expands a variable."""
        parts: list[WordPart] = []
        for word in words:
            # In `eval {}`, the input is itself the script.
            is_script = word == words[0] and self.text(word) == self.placeholders.get(word.start_byte)
            parts += [it._replace(text=b"_") if it.expansion or is_script else it for it in self.parts(word)]
            parts.append(WordPart(b" ", word.end_byte, word.end_byte, ""))
        inner = Script(os.fsdecode(b"".join(part.text for part in parts)), self._sources)
        if "{in}" in inner.placeholders.values():
            return
        for edit in inner.edits(pipefail):
            first = parts[edit.start]
            stop = parts[edit.stop - 1].stop if edit.stop > edit.start else first.start
            if stop == first.start or self.placeholders.get(first.start):
                yield Edit(first.start, stop, _escaped(edit.text, first.quote), edit.in_arithmetic)

    def _producer_edits(self, pipe: Node) -> Iterator[Edit]:
        """Wrap the command before a `|`, so that it exits with 0 if it was only cut off."""
        if not pipe.parent or pipe.parent.type != "pipeline":
            return  # the | of a case pattern, or of arithmetic
        producer = pipe.prev_named_sibling or next(
            it for it in ancestors(pipe) if it.type == "redirected_statement"
        )  # as in `cat <<END | wc`
        # The parser hangs a redirection on all of `a && b >file`, though only `b` writes to this pipe.
        while producer.type in ("redirected_statement", "list", "pipeline", "negated_command"):
            producer = producer.child_by_field_name("body") or producer.named_children[-1]
        timed = re.match(rb"(time\s+(-p\s+)?|!\s+)*", self.source[producer.start_byte :])
        start = producer.start_byte + (timed.end() if timed else 0)
        yield Edit(start, start, "{ ( ")
        # Once `grep -q` has found its line, the answer is yes, however its producers take the closed pipe.
        ending = " ); exit 0; } " if self._ends_in_quiet_grep(pipe.parent) else _UNLESS_CUT_OFF
        yield Edit(pipe.start_byte, pipe.start_byte, ending)

    def _ends_in_quiet_grep(self, pipeline: Node) -> bool:
        for node in ancestors(pipeline):
            if node.type not in ("pipeline", "redirected_statement"):
                break
            pipeline = node if node.type == "pipeline" else pipeline
        while pipeline.type in ("pipeline", "redirected_statement"):
            pipeline = pipeline.child_by_field_name("body") or pipeline.named_children[-1]
        name, *arguments = map(self.unquoted, self.words(pipeline) or [pipeline])
        return bool(re.fullmatch(r"[efz]?grep|rg", name)) and any(map(_QUIET_GREP.fullmatch, arguments))

    def branches_on_a_pipeline(self) -> bool:
        """Tell whether `if`, `while`, `until`, `!` or `||` may test a pipeline that ends in grep or head."""
        nodes = list(walk(self.root))
        readers = (self.text(node.next_named_sibling) for node in nodes if node.type == "|")
        return any(node.type in ("if", "while", "until", "!", "||") for node in nodes) and any(
            re.match(r"([efz]?grep|rg)\b.*\s-(\w*[qml]|-quiet|-silent|-max)|head\b", it) for it in readers
        )

    def plain_words(self) -> tuple[tuple[str, ...], ...]:
        """Return the words of a command that needs no shell, or () if it needs one.

        Each word is a sequence of text, a variable's name, text, and so on.
        """
        commands = self.root.children
        if self.root.has_error or len(commands) != 1 or commands[0].type != "command":
            return ()
        words = self.words(commands[0])
        if len(words) != commands[0].child_count or self.inner_script(commands[0]) or b"\\\n" in self.source:
            return ()
        with suppress(_NeedsShell):
            plain = tuple(map(self._plain_word, words))
            if len(plain[0]) == 1 and plain[0][0] not in BUILTINS:
                return plain
        return ()

    def _plain_word(self, word: Node) -> tuple[str, ...]:
        pieces, after_placeholder = [b""], 0
        for part in self.parts(word):
            if placeholder := self.placeholders.get(part.start):
                name, *others = placeholders.variables(placeholder, self._sources or 0)
                if others or placeholder == "{in}":
                    raise _NeedsShell
                pieces += [name.encode(), b""]
                after_placeholder = part.start + len(placeholder)
            elif part.start >= after_placeholder:
                special = {"": rb"[^\w@%+=:,./\x80-\xff-]", '"': rb"[$`]", "$'": rb"(?s:.)"}.get(part.quote)
                if part.expansion or (special and re.match(special, part.text)):
                    raise _NeedsShell
                pieces[-1] += part.text
        return tuple(map(os.fsdecode, pieces))


class _NeedsShell(Exception):
    """A word has a glob, an expansion or something else that only bash can work out."""


def _escaped(text: str, quote: str) -> str:
    """Return `text` as it must be written inside `quote` to come out unchanged."""
    if quote == "'":
        return text.replace("'", "'\\''")
    return re.sub({"": r"\W", '"': r'[$`"\\]', "$'": r"['\\]"}[quote], r"\\\g<0>", text)


def with_variables(text: str, sources: int | None = 0) -> str:
    """Return the script that bash runs for a command."""
    script = Script(text, sources)
    return script.rewritten(script.edits())
