"""Overlap strips in a temporary file."""

from numpy.testing import assert_array_equal

from sksegment import VolumeSegmenter
from sksegment._inference import strips
from sksegment.datasets import make_volumes


def test_strips_in_a_file_give_the_same_probabilities(monkeypatch):
    X, Y = make_volumes(1, size=(16, 16, 16), random_state=0)
    model = VolumeSegmenter(network="3d", width=2, patch_size=16, max_epochs=1, random_state=0)
    model.fit(X, Y).set_params(tile_size=32)
    volumes, _ = make_volumes(1, size=(66, 70, 100), random_state=1)
    expected = model.predict_proba(volumes)
    monkeypatch.setattr(strips, "_MAX_RESIDENT_BYTES", 1 << 20)  # two of the strips
    assert_array_equal(model.predict_proba(volumes)[0], expected[0])
