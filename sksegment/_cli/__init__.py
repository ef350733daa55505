"""The command line, a thin layer over the public API.

Only the standard library is imported until a command runs, so that ``--help`` is fast.
"""

import sys
import warnings
from collections.abc import Sequence

from sksegment._cli.arguments import build_parser
from sksegment._cli.console import print_stderr
from sksegment._output.errors import USER_ERRORS
from sksegment._utils.imports import explain_missing_packages, import_without_gc

#: The shell's convention for a process that SIGINT terminated.
_INTERRUPTED_EXIT_STATUS = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = build_parser().parse_args(arguments)
    try:
        with explain_missing_packages(f"sksegment {options.command}"), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_stderr(f"warning: {message}")
            return import_without_gc(f"sksegment._cli.{options.command}").run_command(options)
    except KeyboardInterrupt:
        print_stderr("Interrupted.")
        return _INTERRUPTED_EXIT_STATUS
    except USER_ERRORS as error:
        if options.traceback:
            raise
        print_stderr(f"error: {error}")
        return 1


def run_program() -> None:
    # A file name that the terminal cannot encode must not abort a command.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
