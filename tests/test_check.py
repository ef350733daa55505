"""``python -m sksegment check``."""

import pytest
import torch
from helpers import ESTIMATORS, make_fast_estimator
from simulated_gpu import requires_simulated_gpu

from sksegment._cli import check, main
from sksegment._cli.check_cases import list_fit_cases, list_network_cases


def select_cases(monkeypatch, networks, fits=()):
    selected_networks = [case for case in list_network_cases() if case.name in networks]
    selected_fits = [case for case in list_fit_cases() if case.name in fits]
    monkeypatch.setattr(check, "list_network_cases", lambda: selected_networks)
    monkeypatch.setattr(check, "list_fit_cases", lambda: selected_fits)


def test_every_estimator_has_a_case():
    covered = {type(case.model).__name__ for case in list_network_cases() + list_fit_cases()}
    with_device = {
        name for name in ESTIMATORS if "device" in make_fast_estimator(name).get_params(deep=False)
    }
    # These have no network of their own.
    wrappers = {"AutoSegmenter", "EnsembleSegmenter", "TorchSegmenter", "SelfTrainingSegmenter"}
    assert covered >= with_device - wrappers


@pytest.mark.gpu
def test_working_device_passes(monkeypatch, capsys):
    select_cases(monkeypatch, ["digit CNN", "Faster R-CNN"], ["classifier"])
    assert main(["check"]) == 0
    report = capsys.readouterr().out
    assert report.count("\npass ") == 3
    assert torch.__version__.partition("+")[0] in report
    assert "images/s" in report


@requires_simulated_gpu
@pytest.mark.parametrize("fault", ["gradient", "crash"])
def test_faulty_kernel_fails_and_other_cases_still_run(monkeypatch, capsys, fault):
    select_cases(monkeypatch, ["digit CNN", "feature head"])
    original_forward = torch.nn.MaxPool2d.forward

    def faulty_forward(layer, features):
        pooled = original_forward(layer, features)
        if not pooled.is_cuda:
            return pooled
        if fault == "crash":
            raise RuntimeError("no kernel image is available")
        return 2 * pooled - pooled.detach()

    monkeypatch.setattr(torch.nn.MaxPool2d, "forward", faulty_forward)
    assert main(["check"]) == 1
    report = capsys.readouterr().out
    assert "FAIL  digit CNN" in report
    assert "pass  feature head" in report


def test_missing_device_fails(capsys):
    assert main(["check", "--device", "cuda:99"]) == 1
    assert "not available" in capsys.readouterr().out
