"""The options that define what labels mean, which ``train`` stores with the model."""

from argparse import Namespace
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from sksegment._utils.types import IgnoreIndex


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """Each field is the option of its name. The defaults mean that the option is not given."""

    task: str | None = None
    field: str | None = None
    layer: str | None = None
    background: int | str | None = "auto"
    ignore_index: IgnoreIndex = "auto"
    keypoints: bool | str = "auto"
    merge: bool = False
    multilabel: bool | str = "auto"
    absent_classes: str | None = None

    @classmethod
    def from_arguments(cls, arguments: Namespace) -> Self:
        options = cls(**{entry.name: getattr(arguments, entry.name) for entry in fields(cls)})
        parameters = dict(arguments.param)
        if "multilabel" in parameters:
            options = replace(options, multilabel=parameters["multilabel"])
        if "ignore_index" not in parameters:
            return options
        if options.ignore_index not in ("auto", parameters["ignore_index"]):
            raise ValueError("--ignore-index and -p ignore_index differ. Give only one of them.")
        return replace(options, ignore_index=parameters["ignore_index"])

    @classmethod
    def from_estimator(cls, estimator: object) -> Self:
        """Return the stored options. A model that was fitted in Python has none."""
        stored = getattr(estimator, "label_options_", {})
        return cls(**{entry.name: stored.get(entry.name, entry.default) for entry in fields(cls)})

    def to_dict(self) -> dict[str, Any]:
        """Return the options that are given, which is the value of `label_options_`."""
        defaults = asdict(LabelOptions())
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    def with_defaults(self, defaults: "LabelOptions") -> "LabelOptions":
        """Return these options, with `defaults` for those that are not given."""
        return LabelOptions(**defaults.to_dict() | self.to_dict())

    def format_arguments(self) -> str:
        """Return the options as they are written on a command line."""
        arguments = []
        for name, value in self.to_dict().items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                arguments.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                arguments.append(f"--{flag} {'none' if value is None else value}")
        return " ".join(arguments)
