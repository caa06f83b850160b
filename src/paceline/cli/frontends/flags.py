"""Reads a launcher's command line, given a table of its options."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

from paceline.job import kinds, values
from paceline.job.errors import UsageError
from paceline.job.options import Mark, flag_of, marked
from paceline.job.settings import Setting, Settings

T = TypeVar("T")

_OWN = marked(Mark.FRONT_ENDS)
_ON_HELP = "Give ssh, or a target that uses it, to start all nodes with this one command."


class LauncherOption(NamedTuple):
    flag: str
    """As its launcher's manual spells it. Both `-` and `_` are taken."""
    default: str | bool | None
    """False makes it a switch."""
    help: str
    aliases: tuple[str, ...] = ()
    metavar: str = "X"

    @property
    def name(self) -> str:
        return self.flag[2:].replace("-", "_")

    @property
    def is_switch(self) -> bool:
        return self.default is False

    @property
    def spellings(self) -> list[str]:
        both = (f"--{self.name}", f"--{self.name.replace('_', '-')}")
        return list(dict.fromkeys((*self.aliases, self.flag, *both)))


class Flags:
    """The values of one call, each with the place where it was given."""

    def __init__(self, syntax: Syntax, given: Settings, command: tuple[str, ...]) -> None:
        self.syntax = syntax
        self.given = given
        self.command = command
        """The script and its arguments."""
        self.warnings: list[str] = []

    def fill_in(self, weaker: Settings) -> None:
        """From variables or a file, which the command line wins over."""
        self.given = {**weaker, **self.given}

    def setting(self, name: str) -> Setting:
        if name in self.given:
            return self.given[name]
        option = self.syntax.options[name]
        return Setting(option.default, option.flag)

    def read(self, name: str, reader: Callable[[Any], T]) -> T:
        return self.setting(name).read(reader)

    def text(self, name: str) -> str:
        """Empty if it has no value."""
        return "" if self.setting(name).value is None else self.read(name, values.text)

    def is_on(self, name: str) -> bool:
        return self.read(name, values.switch)

    def count(self, name: str, least: int, most: int) -> int:
        return self.read(name, lambda value: values.count(value, least, most))

    def own(self) -> Settings:
        """Paceline's own options, as far as they were given."""
        return {name: self.given[name] for name in _OWN if name in self.given}

    @property
    def is_remote(self) -> bool:
        """The command starts all nodes, on other machines, and not one of them here."""
        return self.text("on") not in ("", "local")

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise UsageError(problem, self.setting(name).where) from None

    def warn(self, name: str, text: str) -> None:
        self.warnings.append(f"{self.setting(name).where}: {text}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See: {self.prog} --help")


class Syntax:
    def __init__(
        self,
        command: str,
        options: Iterable[LauncherOption],
        example: str,
        abbreviates: bool = True,
    ) -> None:
        self.options = {option.name: option for option in options}
        self.own = [option for option in _own_options() if option.name not in self.options]
        self.options.update((option.name, option) for option in self.own)
        self._prog = f"paceline {command}"
        self._abbreviates = abbreviates
        self.example = f"{self._prog} {example}"

    def parse(self, arguments: list[str]) -> Flags:
        start = self._script_position(arguments)
        parser = self._parser()
        words = [word for word in arguments[:start] if word != "--"]
        for at in reversed(range(len(words) - 1)):  # argparse would take its value for a flag
            if words[at] in self.options["resume_args"].spellings:
                words[at : at + 2] = ["=".join(words[at : at + 2])]
        found, unknown = parser.parse_known_args(words)
        if unknown:
            flag = unknown[0].partition("=")[0]
            nearest = difflib.get_close_matches(flag[:100], self.completions(""), n=1, cutoff=0.8)
            hint = f" (did you mean {nearest[0]}?)" if nearest else ""
            parser.error(f"unrecognized arguments: {flag}{hint}")
        given = {
            name: Setting(value, self.options[name].flag)
            for name, value in vars(found).items()
            if value is not None
        }
        return Flags(self, given, tuple(arguments[start:]))

    def completions(self, start: str) -> list[str]:
        """One spelling of each option that begins so."""
        matches = (
            [flag for flag in (option.flag, *option.spellings) if flag.startswith(start)]
            for option in self.options.values()
        )
        return [flags[0] for flags in matches if flags]

    def _parser(self) -> _Parser:
        parser = _Parser(
            prog=self._prog,
            usage="%(prog)s [OPTIONS] SCRIPT [ARGS...]",
            epilog=f"Example:\n  {self.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=self._abbreviates,
        )
        own = parser.add_argument_group("Paceline's own options")
        theirs = parser.add_argument_group("The launcher's options")
        for name, option in self.options.items():
            add = own.add_argument if option in self.own else theirs.add_argument
            spellings, help = option.spellings, option.help
            if option.is_switch:
                add(*spellings, dest=name, action="store_true", default=None, help=help)
            else:
                action = "append" if name == "option" else "store"
                add(*spellings, dest=name, action=action, metavar=option.metavar, help=help)
        return parser

    def _script_position(self, arguments: list[str]) -> int:
        """Found by hand, since argparse would trip over the script's own flags."""
        at = 0
        while at < len(arguments) and arguments[at].startswith("-"):
            if arguments[at] == "--":
                return at + 1
            at += 2 if self._takes_the_next(arguments[at]) else 1
        return at

    def _takes_the_next(self, word: str) -> bool:
        has_its_value = "=" in word or (not word.startswith("--") and len(word) > 2)
        if has_its_value or word in ("-h", "--help"):
            return False
        options = self.options.values()
        meant = [option for option in options if word in option.spellings]
        if not meant:
            meant = [x for x in options if any(flag.startswith(word) for flag in x.spellings)]
        return bool(meant) and not any(option.is_switch for option in meant)


def _own_options() -> Iterator[LauncherOption]:
    for name, option in _OWN.items():
        default = False if option.kind is kinds.SWITCH else None
        help = _ON_HELP if name == "on" else option.help
        yield LauncherOption(flag_of(name), default, help, option.aliases, option.kind.metavar)
