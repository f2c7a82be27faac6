"""Finds what a shell command depends on: variables, exported functions, programs on PATH, and scripts.

It follows the exported functions and shell scripts that it finds, and adds what those name. It only
reads text, so a name that is computed as the command runs is not found.
"""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from typing import TYPE_CHECKING

from mrtree import deps
from mrtree.shell.syntax import BUILTINS, SHELL, Script, ancestors, walk

if TYPE_CHECKING:
    from tree_sitter import Node

    from mrtree.plan.stage import Dependency

# The variables that a script has certainly set at some point, with their values where those are known.
Assigned = dict[str, str | None]

_SET_FOR_THE_COMMAND = re.compile(
    r"MRTREE_(INPUT|BASE|FOLDER|OUT)\w*|PARALLEL_(SEQ|JOBSLOT)|(mapreduce|mapred|map_input)_\w+|job_local_dir"
    r"|\d+|_|BASH(?!_ENV|_FUNC_)\w*|OLDPWD|SHLVL|S?RANDOM|SECONDS|LINENO|PIPESTATUS|PPID|REPLY|OPT(ARG|IND)|IFS"
)
# How other languages read a variable: ENVIRON["X"], os.environ.get("X"), getenv("X"), $ENV{X}, env.X
_READ_BY_NAME = re.compile(r"(?i:environ|env)\W+(?:(?:get|fetch)\W+)?(\w+)\b(?!=[^=])")
_SUFFIXES = (".awk", ".bash", ".jl", ".jq", ".js", ".lua", ".php", ".pl", ".py", ".r", ".rb", ".sed", ".sh")
_INTERPRETER = re.compile(r"(python|perl|ruby|node|lua|php|julia|Rscript|(ba|da|z|k)?sh|source|\.)[\d.]*")
_TAKES_F = re.compile(r"[gmn]?awk|g?sed|[efz]?grep|rg|jq|mlr|psql|make")
_RUNS_ANOTHER = re.compile(
    r"env|time|timeout|nice|ionice|nohup|setsid|stdbuf|taskset|flock|sudo|xargs|parallel|exec|command"
)
_AFTER_KEYWORD = re.compile(rb"(?<!\S)(if|then|elif|else|while|until|do|!|\{)[ \t]+\Z")
# What is assigned inside one of these may not be assigned after it.
_OWN_SCOPE = (
    *("subshell", "command_substitution", "process_substitution", "function_definition", "do_group"),
    *("if_statement", "elif_clause", "else_clause", "case_item", "while_statement"),
)
# How a script names its own folder: $(dirname "$0"), ${0%/*}, and the same of BASH_SOURCE
_ITSELF = r"(?:0|BASH_SOURCE(?:\[0\])?)"
_OWN_FOLDER = re.compile(rf'\$\(dirname (?:-- )?"?\$\{{?{_ITSELF}\}}?"?\)|\$\{{{_ITSELF}%/\*\}}')
_LARGEST_FOLLOWED = 1 << 17  # bytes of a script whose text is read for more names


class Names:
    """Everything that one command names."""

    def __init__(self, script: Script) -> None:
        self.variables: set[str] = set()  # mrtree's and bash's own among them
        self.functions: dict[str, Script] = {}  # exported ones, by the variable that holds each
        self.scripts: set[str] = set()  # those that the command's own text spells out
        self._files: set[str] = set()  # those and all other scripts
        self._programs: set[str] = set()
        self._written: set[str] = set()
        self._followed: set[str] = set()
        self._folder = ""  # where the last `cd` went
        self._depth = 0  # of the functions, scripts and `eval` text that are being followed
        self._read(script, {})
        if startup := os.environ.get("BASH_ENV"):
            self.variables.add("BASH_ENV")
            self._add_file(startup, {}, is_shell=True)

    def users_variables(self) -> set[str]:
        """Return the named variables that neither mrtree nor bash sets."""
        return {name for name in self.variables if not _SET_FOR_THE_COMMAND.fullmatch(name)}

    def dependencies(self) -> tuple[Dependency, ...]:
        names = sorted(self.users_variables())
        files = sorted(path for path in self._files if os.path.abspath(path) not in self._written)
        return (
            *(deps.Variable(name) for name in [*names, *sorted(self.functions)] if name != "PWD"),
            *(deps.Value("the working folder", os.getcwd()) for name in names if name == "PWD"),
            *map(deps.Program, sorted(self._programs)),
            *(deps.FileDependency(f"the script {path}", path) for path in files),
        )

    def _read(self, script: Script, assigned: Assigned) -> None:
        text = os.fsdecode(script.source)
        self._read_other_language(text)
        if script.root.has_error:  # the tree may lack some of them
            self.variables.update(re.findall(r"\$\{?[#!]?(\w+)", text))
        self._visit(script, script.root, assigned)

    def _read_other_language(self, text: str) -> None:
        self.variables.update(os.environ.keys() & _READ_BY_NAME.findall(text))

    def _visit(self, script: Script, node: Node, assigned: Assigned) -> None:
        """Add what a node names, and note in `assigned` what it sets."""
        if node.type in _OWN_SCOPE:
            assigned = dict(assigned)
        name = script.text(node.child_by_field_name("name") or node.child_by_field_name("variable"))
        match node.type:
            case "command":
                self._visit_command(script, node, assigned)
            case "variable_assignment":
                for child in node.children if node.children[1].type == "+=" else node.children[1:]:
                    self._visit(script, child, assigned)
                value = node.child_by_field_name("value")
                assigned[name] = _value(script, value, assigned) if value else ""
            case "for_statement":
                for word in node.children_by_field_name("value"):
                    if _is_script(path := _value(script, word, assigned) or "", ["in"]):
                        self._add_file(os.path.join(self._folder, path), assigned, spelled_out=True)
                for child in node.children[2:]:
                    self._visit(
                        script, child, assigned | {name: None} if child.type == "do_group" else assigned
                    )
            case "variable_name" | "word":
                self._visit_word(script, node, assigned)
            case _:
                for at, child in enumerate(node.children):
                    # The `else` cannot count on the `then`, nor the right of `&&` be counted on.
                    after_then = node.type in ("if_statement", "elif_clause") and any(
                        it.type == "then" for it in node.children[:at]
                    )
                    may_not_last = after_then or node.type == "pipeline" or (node.type == "list" and at)
                    self._visit(script, child, dict(assigned) if may_not_last else assigned)
                if node.type == "file_redirect":
                    self._visit_redirection(script, node, assigned)
                elif node.type == "heredoc_redirect" and SHELL.match(script.text(node.prev_sibling)):
                    body = (script.text(it) for it in node.children if it.type == "heredoc_body")
                    self._follow("".join(body), assigned, is_own_text=True)

    def _visit_word(self, script: Script, node: Node, assigned: Assigned) -> None:
        name = script.text(node)
        if node.type == "word":
            if re.match(r"~(/|\Z)", name):
                name = "HOME"
            elif not any(it.type in ("subscript", "c_style_for_statement") for it in ancestors(node)):
                return  # elsewhere a bare word is no variable
        if re.fullmatch(r"\w+", name) and name not in assigned:
            self.variables.add(name)
        if node.prev_sibling and node.prev_sibling.type == "!":  # ${!name} reads the variable that it names
            self.variables.update(filter(None, [assigned.get(name, os.environ.get(name))]))

    def _visit_redirection(self, script: Script, node: Node, assigned: Assigned) -> None:
        writes = any(">" in child.type for child in node.children)
        for word in node.children_by_field_name("destination")[:1]:
            path = os.path.join(self._folder, _value(script, word, assigned) or "")
            if writes:
                self._written.add(os.path.abspath(path))
                continue
            statement = node.parent and (node.parent.child_by_field_name("body") or node.parent)
            commands = [it for it in walk(statement or node) if it.type == "command"]
            before = [script.unquoted(it) for it in script.words(commands[-1])] if commands else []
            if _is_script(path, ["<"]):
                self._add_file(path, assigned, spelled_out=True)
            elif len(before) == 1 and _INTERPRETER.fullmatch(before[0]):  # python < script
                self._add_file(path, assigned)

    def _visit_command(self, script: Script, node: Node, assigned: Assigned) -> None:
        own = dict(assigned)  # with the assignments that stand before the command
        for child in node.children:
            self._visit(script, child, own if child.type == "variable_assignment" else assigned)
        nodes = script.words(node)
        words = [_value(script, word, assigned) or "" for word in nodes]
        if not words:
            return
        self._add_scripts(script, nodes, words, own)
        # An unquoted variable may hold a command and its arguments.
        is_split = any(part.expansion and not part.quote for part in script.parts(nodes[0]))
        self._add_command([*words[0].split(), *words[1:]] if is_split else words, own)
        if inner := script.inner_script(node):
            text = " ".join(_value(script, word, assigned, unknown="_") or "" for word in inner)
            self._follow(text, own, is_own_text=words[0] not in ("eval", "trap"))
        match words:
            case ["cd", folder, *_]:
                self._folder = os.path.join(self._folder, folder)
            case ["read" | "mapfile" | "readarray", *arguments]:
                assigned.update(dict.fromkeys(filter(str.isidentifier, arguments)))
            case ["printenv", *arguments]:
                self.variables.update(filter(str.isidentifier, arguments))
            case ["cp" | "mv" | "ln" | "install" | "touch" | "rm", *_, target]:
                self._written.add(os.path.abspath(os.path.join(self._folder, target)))

    def _add_scripts(self, script: Script, nodes: list[Node], words: list[str], assigned: Assigned) -> None:
        """Add the words of one command that name a script."""
        for at, (node, word) in enumerate(zip(nodes, words, strict=True)):
            before = list(map(os.path.basename, words[:at]))
            path = os.path.join(self._folder, word.removeprefix("--file="))
            if before[-1:] in (["-o"], ["--output"]) or "tee" in before:
                self._written.add(os.path.abspath(path))
            elif word.startswith("--file=") or (_is_script(path, before) if before else "/" in word):
                spelled_out = word == _value(script, node, {})
                if not before and _AFTER_KEYWORD.search(script.source[: node.start_byte]):
                    spelled_out &= _is_script(path, ["do"])
                is_shell = bool(before and (before[-1] in (".", "source") or SHELL.fullmatch(before[-1])))
                self._add_file(path, assigned, spelled_out, is_shell)

    def _add_command(self, words: list[str], assigned: Assigned) -> None:
        """Add the function or program that a command runs, and any that this runs in turn."""
        name, *arguments = words or [""]
        if body := os.environ.get(variable := f"BASH_FUNC_{name}%%"):
            if variable not in self.functions:
                self.functions[variable] = Script(f"{name} {body}")
                self._follow(self.functions[variable], assigned)
        elif "/" in name:
            for folder in self._folder, "":  # the `cd` may have been in a subshell
                self._add_file(os.path.join(folder, name), assigned)
        elif name and name not in BUILTINS and "{" not in name:
            self._programs.add(name)
            if path := shutil.which(name):
                self._follow_file(path, assigned)
            if (search_path := assigned.get("PATH")) and (other := shutil.which(name, path=search_path)):
                self._add_file(other, assigned)
        if name in (".", "source") and arguments and (found := shutil.which(arguments[0], os.R_OK)):
            self._add_file(found, assigned, is_shell=True)
        if _INTERPRETER.fullmatch(
            os.path.basename(name)
        ):  # its script is its first argument that is no option
            for first in [it for it in arguments if not it.startswith("-")][:1]:
                is_shell = name in (".", "source") or bool(SHELL.fullmatch(os.path.basename(name)))
                self._add_file(path := os.path.join(self._folder, first), assigned, is_shell=is_shell)
                if "-m" in arguments[: arguments.index(first)]:  # a Python module, or a package's main
                    path = os.path.join(self._folder, first.replace(".", "/"))
                    self._add_file(f"{path}.py", assigned)
                    self._add_file(f"{path}/__main__.py", assigned)
        for at, word in enumerate(arguments):
            if word in ("-exec", "-execdir"):
                self._add_command(arguments[at + 1 :], assigned)
            elif _RUNS_ANOTHER.fullmatch(os.path.basename(name)) and (
                shutil.which(word) or f"BASH_FUNC_{word}%%" in os.environ
            ):
                self._add_command(arguments[at:], assigned)
                break

    def _add_file(
        self, path: str, assigned: Assigned, spelled_out: bool = False, is_shell: bool = False
    ) -> None:
        if os.path.isfile(path) and os.access(path, os.R_OK):
            self._files.add(path)
            if spelled_out and not self._depth:
                self.scripts.add(path)
            self._follow_file(path, assigned, is_shell)

    def _follow_file(self, path: str, assigned: Assigned, is_shell: bool = False) -> None:
        with suppress(OSError):
            if os.path.getsize(path) > _LARGEST_FOLLOWED:
                return
            with open(path, "rb") as file:
                text = os.fsdecode(file.read())
            if "\0" in text:
                return
            if is_shell or path.endswith((".sh", ".bash")) or re.match(r"#![^\n]*\b(ba|da|z|k)?sh\b", text):
                named_path = "PATH" in self.variables
                self._follow(_OWN_FOLDER.sub(lambda _: os.path.dirname(path) or ".", text), assigned)
                if not named_path:  # launchers all extend it; what it finds is a dependency already
                    self.variables.discard("PATH")
            else:
                self._read_other_language(text)

    def _follow(self, script: Script | str, assigned: Assigned, is_own_text: bool = False) -> None:
        if isinstance(script, str):
            if script in self._followed or len(self._followed) > 200:
                return
            self._followed.add(script)
            script = Script(script)
        folder, self._depth = self._folder, self._depth + (not is_own_text)
        # Only exported variables reach another program, so what was assigned so far is not counted on.
        self._read(script, {name: value for name, value in assigned.items() if name == "PATH"})
        self._folder, self._depth = folder, self._depth - (not is_own_text)


def _value(script: Script, word: Node, assigned: Assigned, unknown: str | None = None) -> str | None:
    """Return what a word expands to. An expansion that only running it would tell gives `unknown`."""
    pieces = []
    for part in script.parts(word):
        text: str | None = os.fsdecode(part.text)
        if part.expansion:
            match = re.fullmatch(r"\$(\w+)|\$\{(\w+)(?::?[-=]([\w./-]*))?\}", text or "")
            name = match and (match[1] or match[2])
            text = name and assigned.get(name, os.getcwd() if name == "PWD" else os.environ.get(name))
            text = text or (match and match[3]) or unknown
        if text is None:
            return None
        pieces.append(os.fsencode(text))
    return os.path.expanduser(os.fsdecode(b"".join(pieces)))


def _is_script(path: str, before: list[str]) -> bool:
    """Tell whether an argument is a script, given the words that stand before it in its command."""
    return bool(
        path.lower().endswith(_SUFFIXES)
        or _INTERPRETER.fullmatch(before[-1])
        or (any(map(_TAKES_F.fullmatch, before)) and re.fullmatch(r"-[a-zA-Z]*f|--(from-)?file", before[-1]))
        or _has_shebang(path)
    )


def _has_shebang(path: str) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK | os.X_OK):
        return False
    with open(path, "rb") as file:
        return file.read(2) == b"#!"
