"""Terminal output. Results go to standard output, and everything else to standard error."""

import sys


def make_printable(text: object) -> str:
    """Return `text` as one line without control characters, which a file name could inject."""
    line = " ".join(str(text).split())
    return "".join(character if character.isprintable() else "?" for character in line)


def print_stderr(text: object) -> None:
    print(make_printable(text), file=sys.stderr)


def report_skipped_input(failed_names: list[str], name: str, error: Exception) -> None:
    """Print the `error` of the input `name`, and add that to `failed_names`."""
    failed_names.append(name)
    print_stderr(f"error: skipped {name}: {error}")
