"""Copy the results file into the tables of the README and of the benchmarks page.

    python examples/benchmarks/report.py [--check]

A table replaces the lines between ``.. results: SELECTION`` and ``.. end of results``. SELECTION is
"summary", "environment", or a device type followed by the names of benchmarks or their modules.
"""

import argparse
import csv
import io
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from results import DEFAULT_PATH, Run, format_figures, is_selected, read_results

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "README.rst", ROOT / "docs" / "benchmarks.rst")
BLOCK = re.compile(r"^(\.\. results: ([^\n]+)\n).*?^(\.\. end of results\n)", re.M | re.S)

#: For each kind of data: the estimator, and the benchmark whose first row is its example.
SUMMARY = {
    "Images with masks": ("AutoSegmenter", "masks.camvid"),
    "A few strokes or masks": ("FeatureSegmenter", "few_labels.strokes"),
    "Touching objects, each outlined": ("InstanceSegmenter", "instances.nuclei"),
    "Boxes": ("BoxDetector", "detection.bccd"),
    "CT, MRI or stacks with masks": ("VolumeSegmenter", "volumes.hippocampus"),
    "Small images, one class each": ("CNNDigitClassifier", "digits.mnist"),
    "No labels, or boxes or points": ("PromptSegmenter", "prompts.nuclei"),
    "Only good parts": ("AnomalySegmenter", "anomalies.magnetic_tile"),
}

type Results = dict[str, dict[str, Run]]


def format_table(*rows: Sequence[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return ".. csv-table::\n   :header-rows: 1\n\n" + textwrap.indent(text.getvalue(), "   ")


def format_summary(runs: dict[str, Run]) -> str:
    rows = []
    for data, (estimator, name) in SUMMARY.items():
        row = runs[name].rows[0]
        rows.append(
            (data, f"``{estimator}``", row.case.split(", ``")[0], format_figures(row.figures))
        )
    return format_table(("What I have", "Estimator", "Example", "Result on one CPU core"), *rows)


def format_environment(results: Results) -> str:
    runs_by_hardware = defaultdict(list)
    for runs in results.values():
        for run in runs.values():
            runs_by_hardware[run.hardware].append(run)

    def join_unique(values: Iterable[str]) -> str:
        return ", ".join(sorted(set(values)))

    rows = [
        (hardware, join_unique(run.commit for run in runs), join_unique(run.date for run in runs))
        for hardware, runs in runs_by_hardware.items()
    ]
    return format_table(("Hardware", "Commits", "Dates"), *rows)


def format_runs(runs: dict[str, Run], selections: Sequence[str]) -> str:
    rows = [
        (
            f"``{name}``" if index == 0 else "",
            row.case,
            format_figures(row.figures),
            row.format_peer(),
        )
        for selection in selections
        for name, run in runs.items()
        if is_selected(name, selection)
        for index, row in enumerate(run.rows)
    ]
    if not rows:
        return "The results file has no run of these benchmarks.\n"
    return format_table(("Benchmark", "Case", "sksegment", "Compared with"), *rows)


def format_block(results: Results, selection: str) -> str:
    if selection == "summary":
        return format_summary(results["cpu"])
    if selection == "environment":
        return format_environment(results)
    device_type, *selections = selection.split()
    return format_runs(results.get(device_type, {}), selections)


def update_tables(text: str, results: Results) -> str:
    return BLOCK.sub(
        lambda match: f"{match[1]}\n{format_block(results, match[2])}\n{match[3]}", text
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a table is out of date")
    is_check = parser.parse_args().check
    results = read_results(DEFAULT_PATH)
    for path in PAGES:
        text = path.read_text("utf-8")
        updated = update_tables(text, results)
        if not is_check:
            path.write_text(updated, "utf-8")
        elif updated != text:
            sys.exit(f"The tables of {path} differ from {DEFAULT_PATH}. Run {__file__}.")


if __name__ == "__main__":
    main()
