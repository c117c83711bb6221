"""Build the command line from the command modules, and turn errors into one line."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from importlib import import_module

import click

from firstfault import __version__
from firstfault.cli.output import warn
from firstfault.model.errors import InputError

# Each is a module here whose `command` returns the exit status, or None for 0.
COMMANDS = ("explain", "run", "status", "check", "lint", "triage", "prune", "causes", "mcp")
USAGE_ERROR = 2
INTERRUPTED = 128 + signal.SIGINT
BROKEN_PIPE = 128 + 13  # Windows has no signal.SIGPIPE


class _LazyGroup(click.Group):
    """The group of commands, of which it imports only the one asked for, to start quickly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            meant = _meant(args[0])
            raise InputError(f"there is no command {args[0]!r}: did you mean `firstfault {meant}`?")
        return super().resolve_command(ctx, args)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"firstfault.cli.{cmd_name}").command
        command.name, command.short_help = cmd_name, (command.help or "").partition("\n")[0]
        return command


def _meant(word: str) -> str:
    """What a user who typed this word in place of a command probably meant."""
    from difflib import get_close_matches

    near = get_close_matches(word, [*COMMANDS, "--help", "--version"], 1)
    return near[0] if near else f"explain {word}"


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="firstfault %(version)s")
def root() -> None:
    """Find the first fault in a failed or hung distributed PyTorch job.

    \b
    Example: firstfault explain slurm-4821.out

    \b
    Completion in bash, in zsh (after compinit) and in fish:
      eval "$(_FIRSTFAULT_COMPLETE=bash_source firstfault)"
      eval "$(_FIRSTFAULT_COMPLETE=zsh_source firstfault)"
      _FIRSTFAULT_COMPLETE=fish_source firstfault | source
    """


def dispatch(arguments: list[str]) -> int:
    """Run one command line and give its exit status."""
    try:
        status = root.main(
            arguments or ["--help"],
            "firstfault",
            standalone_mode=False,
            # Left to itself, click writes help at least 50 columns wide.
            terminal_width=min(shutil.get_terminal_size().columns, 80) - 2,
        )
    except InputError as error:
        warn(str(error))
        return USAGE_ERROR
    except click.ClickException as error:
        warn(f"{' '.join(error.format_message().split())} (see --help)")
        return USAGE_ERROR
    except (KeyboardInterrupt, click.Abort):
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    return status if isinstance(status, int) else 0
