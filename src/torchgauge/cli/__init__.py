"""The command line: parse, call the library, render. The only package that prints or exits."""

import sys
from importlib import import_module
from typing import Any

import click

from torchgauge import __version__
from torchgauge.cli.streams import guarded
from torchgauge.errors import InputError, is_disk_full

# command -> (module in this package, one-line help). The help is here so that `--help` imports no command.
_COMMANDS = {
    "bench": ("bench", "Find which variant is fastest, and check that all agree."),
    "profile": ("profile", "Say why a variant is slower, by operator and by module."),
    "trace": ("trace", "Say where the time in a profiler trace goes, and what is wrong."),
    "diff": ("diff", "Say what changed between two traces, or two saved results."),
    "tune": ("tune", "Find the fastest correct way to run a step, within a memory limit."),
    "estimate": ("estimate", "Estimate a step's time and memory, here or on a GPU that you lack."),
    "report": ("report", "Show a saved result again, or turn it into HTML, Markdown or CSV."),
    "calibrate": ("devices", "Measure this machine for `estimate`."),
    "devices": ("devices", "List the devices that `estimate` knows."),
    "studies": ("studies", "List the built-in workloads."),
}
_CLOSED_PIPE = 141  # what a shell reports for a command that SIGPIPE has ended


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        """Finish the work and its files whatever becomes of the streams, and then say what was lost."""
        with guarded("stderr"), guarded("stdout") as output:
            try:
                return super().main(*args, **options)
            except SystemExit as ending:
                sys.stdout.flush()
                if isinstance(output.error, BrokenPipeError):
                    sys.exit(ending.code or _CLOSED_PIPE)
                if output.error:
                    click.echo(f"error: cannot write to standard output: {output.error.strerror}", err=True)
                    sys.exit(2)
                raise

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(import_module(f"torchgauge.cli.{_COMMANDS[cmd_name][0]}"), cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, click.UsageError) as error:
            if isinstance(error.__cause__, BrokenPipeError):  # an output's path led to a pipe
                ctx.exit(_CLOSED_PIPE)
            from torchgauge.reports.cells import printable

            message = error.format_message() if isinstance(error, click.UsageError) else str(error)
            for line in (f"error: {message}", *"\n".join(getattr(error, "__notes__", ())).splitlines()):
                click.echo(printable(line), err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            ctx.exit(130)
        except OSError as error:
            if not is_disk_full(error):
                raise
            where = click.format_filename(error.filename) if error.filename else "a file"
            click.echo(f"error: cannot write {where}: {error.strerror}; free some space", err=True)
            ctx.exit(2)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="torchgauge")
def main() -> None:
    """Which way of running PyTorch code is fastest, why, and what it will cost on another machine."""
