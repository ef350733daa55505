"""Run benchmarks, each in a separate process, and write their figures to a results file.

    python examples/benchmarks/run.py --data DIR [--time-scale FACTOR] [NAME ...]

DIR contains the data sets that data.py reads. The peers are in requirements.txt. NAME `module.x`
runs the function `benchmark_x`, and NAME `module` runs all of that module's. Without a NAME, all
run, including the module `gpu` if there is a CUDA device. report.py copies the results to the docs.
"""

import argparse
import os
import re
import subprocess
import sys
from datetime import date
from importlib import import_module
from pathlib import Path

import results

DIRECTORY = Path(__file__).parent


def list_benchmarks() -> list[str]:
    """Read the names from the sources, since importing a module may need optional libraries."""
    return [
        f"{path.stem}.{name}"
        for path in sorted(DIRECTORY.glob("*.py"))
        for name in re.findall(r"^def benchmark_(\w+)", path.read_text("utf-8"), re.M)
    ]


def get_commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.check_output(command, cwd=DIRECTORY, text=True).strip()


def run_benchmark(name: str, options: argparse.Namespace) -> None:
    import measuring

    commit = options.commit or get_commit()
    hardware = measuring.describe_hardware()
    print(f"## {name} at {commit} on {hardware}", flush=True)
    module, function = name.split(".")
    getattr(import_module(module), f"benchmark_{function}")()
    today = date.today().isoformat()
    run = results.Run(commit, today, hardware, options.time_scale, results.recorded_rows)
    results.save_run(options.output, measuring.DEVICE_CONFIG.device.type, name, run)


def select_benchmarks(names: list[str]) -> list[str]:
    benchmarks = list_benchmarks()
    if names:
        return [item for name in names for item in benchmarks if results.is_selected(item, name)]
    import torch

    return [name for name in benchmarks if torch.cuda.is_available() or not name.startswith("gpu.")]


def parse_arguments() -> argparse.Namespace:
    benchmarks = list_benchmarks()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(benchmarks))
    parser.add_argument("--data", default=os.environ.get("SKSEGMENT_DATA"), help="data directory")
    parser.add_argument("--output", type=Path, default=results.DEFAULT_PATH, help="results file")
    parser.add_argument("--commit", help="the commit to record; by default, that of the checkout")
    parser.add_argument(
        "--time-scale", type=float, default=1.0, metavar="FACTOR", help="multiplies each max_time"
    )
    options = parser.parse_args()
    if not options.data or not all(select_benchmarks([name]) for name in options.names):
        parser.error(f"--data is required, and each NAME must be one of: {', '.join(benchmarks)}")
    if not options.time_scale > 0:
        parser.error(f"--time-scale must be positive; got {options.time_scale}")
    return options


def main() -> None:
    options = parse_arguments()
    os.environ["SKSEGMENT_DATA"] = options.data
    os.environ["SKSEGMENT_TIME_SCALE"] = str(options.time_scale)
    names = select_benchmarks(options.names)
    if len(names) == 1:
        run_benchmark(names[0], options)
        return
    command = [sys.executable, __file__, f"--output={options.output}"]
    command += [f"--time-scale={options.time_scale}", f"--commit={options.commit or get_commit()}"]
    failed = [name for name in names if subprocess.run([*command, name]).returncode]
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
