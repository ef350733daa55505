"""The results file, which holds the latest run of each benchmark with its commit and hardware."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock

DEFAULT_PATH = Path(__file__).with_name("results.json")

#: Each value by the text that follows it, such as ``{"mean IoU": 0.65, "s to fit": 120}``.
type Figures = dict[str, float]


@dataclass(frozen=True)
class Row:
    #: The data and the model, in reStructuredText.
    case: str
    figures: Figures
    peer_name: str = ""
    peer_figures: Figures = field(default_factory=dict)

    def format_peer(self) -> str:
        return self.peer_name and f"{self.peer_name}: {format_figures(self.peer_figures)}"


@dataclass(frozen=True)
class Run:
    commit: str
    date: str
    hardware: str
    time_scale: float
    rows: list[Row]

    @classmethod
    def from_json(cls, entry: dict) -> Self:
        return cls(**entry | {"rows": [Row(**row) for row in entry["rows"]]})


#: The rows of the benchmark that this process runs.
recorded_rows: list[Row] = []


def is_selected(name: str, selection: str) -> bool:
    """Return whether `selection` is the benchmark `name`, or its module."""
    return selection in (name, name.partition(".")[0])


def format_value(value: float) -> str:
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    if 0.99 < value < 1:
        return f"{value:.4f}"
    return f"{value:.3f}" if abs(value) < 1 else f"{value:#.3g}"


def format_figures(figures: Figures) -> str:
    cells = (f"{format_value(value)} {label}" for label, value in figures.items())
    return ", ".join(cell.replace(" %", "%") for cell in cells)


def record_result(
    case: str, figures: Figures, peer_name: str = "", peer_figures: Figures | None = None
) -> None:
    row = Row(case, figures, peer_name, peer_figures or {})
    recorded_rows.append(row)
    print(case, format_figures(figures), row.format_peer(), sep=" | ", flush=True)


def read_results(path: Path) -> dict[str, dict[str, Run]]:
    """Return the run of each benchmark, for each device type."""
    content = json.loads(path.read_text("utf-8")) if path.exists() else {}
    return {
        device_type: {name: Run.from_json(entry) for name, entry in runs.items()}
        for device_type, runs in content.items()
    }


def save_run(path: Path, device_type: str, name: str, run: Run) -> None:
    """Replace one benchmark's entry. Other processes may write other entries at the same time."""
    with FileLock(path.with_suffix(".lock")):
        results = read_results(path)
        results.setdefault(device_type, {})[name] = run
        content = {
            device: {key: asdict(runs[key]) for key in sorted(runs)}
            for device, runs in results.items()
        }
        text = json.dumps(content, indent=1, default=lambda scalar: scalar.item())
        path.write_text(f"{text}\n", "utf-8")
