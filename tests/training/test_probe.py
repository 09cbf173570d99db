import numpy as np
import pytest

from inference import features
from training.probe import LinearProbe


@pytest.mark.parametrize("event_counts, expected", [([50, 1], 1), ([3, 1], 1), ([0, 0], None)])
def test_probe_auc_ignores_a_label_with_one_event(event_counts, expected, monkeypatch):
    """The features determine the first label, and are independent of the second."""
    rng = np.random.default_rng(0)
    y = np.vstack([rng.random((200, 2)) < 0.3, np.arange(100)[:, None] < event_counts]).astype(np.float32)
    h = np.column_stack([y[:, 0], rng.normal(size=300)])
    monkeypatch.setattr(features, "encode_cached_images", lambda *_: h)
    assert LinearProbe(None, y, train_count=200).compute_auc(None) == expected
