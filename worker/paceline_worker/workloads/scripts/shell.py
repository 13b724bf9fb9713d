"""Turns a spec's command, a line for bash or a list of words, into the words of a process."""

import re
from collections.abc import Iterator
from pathlib import Path

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}", re.ASCII)
_SHELLS = {"bash", "dash", "sh", "zsh"}
_GOES_ON = re.compile(r"(\\|&&|\|)\s*$")
_LOOKS_AT_A_STATUS = re.compile(r"\|\||(?<![\w-])(if|elif|while|until|!)\s")
_PLAIN = re.compile(r"(?!\w+=)[\w@%+=:,./ \t-]*")
_POSIX_STRICT = "set -e; if (set -o pipefail) 2>/dev/null; then set -o pipefail; fi"
STRICT = Path(__file__).with_name("strict.bash")
_BEFORE_EACH = """trap '_paceline_next $? $LINENO "${!-}" "$_"' DEBUG"""
"""`$_` comes last, so that the user's next command still has it."""
_AS_A_SCRIPT = """exec bash -s "$@" 3<&0 <<<'_paceline_program=$2; eval "$_paceline_program" <&3 3<&-'"""
"""Under `-c`, bash forgets how a job in the background ended before `wait` can ask. For a script it remembers."""


def words(command: str | list[str], variables: dict[str, str], shell: str | None = "bash") -> list[str]:
    """`variables` are the job's own. A shell has them from its environment, and a list has them filled in.

    An image may have only `sh`, or no shell, and then runs a line only if that `is_plain`.
    """
    if isinstance(command, str) and shell:
        if re.search(r"(?<![&\\])&\s*\Z", command):  # else its last program would be killed as it starts
            command += "\nwait"
        return ["bash", "-c", *_strictly(command)] if shell == "bash" else [shell, "-c", f"{_POSIX_STRICT}; {command}"]
    command = command.split() if isinstance(command, str) else command
    has_shell = any(Path(word).name in _SHELLS for word in command)
    return [
        # In a shell's program, a value would be read as code.
        expanded(word, of_paceline(variables) if has_shell and re.fullmatch(r"-\w*c", before) else variables)
        for before, word in zip(["", *command], command, strict=False)
    ]


def is_plain(command: str | list[str]) -> bool:
    """Whether it is no more than words and variables."""
    return not isinstance(command, str) or bool(_PLAIN.fullmatch(_VARIABLE.sub("", command.strip())))


def of_paceline(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name.startswith("PACELINE_")}


def expanded(text: str, variables: dict[str, str]) -> str:
    return _VARIABLE.sub(lambda found: variables.get(found[1] or found[2], found[0]), text)


def _strictly(line: str) -> list[str]:
    """What follows `bash -c`. Our part stays on the first line, so that bash's messages have the user's numbers."""
    if re.search(r"\bset \+e\b", line):
        return [f"set -o pipefail; {line}"]
    chains = " ".join(map(str, _chains(line)))
    program = f'_paceline_chains=" {chains} "; . "$1"; set --; {_BEFORE_EACH}; {line}'
    return [_AS_A_SCRIPT, "bash", str(STRICT), program]


def _chains(text: str) -> Iterator[int]:
    """The numbers of the lines of each `a && b` whose status nothing else looks at."""
    statement: dict[int, str] = {}
    for number, line in enumerate([*text.split("\n"), ""], 1):
        statement[number] = line
        if not _GOES_ON.search(line):
            whole = " ".join(statement.values())
            yield from statement if "&&" in whole and not _LOOKS_AT_A_STATUS.search(whole) else ()
            statement = {}
