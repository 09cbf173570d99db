import numpy as np
import pytest
import torch

from training import features
from training.probe import Probe


@pytest.mark.parametrize("events, expected", [([50, 1], 1), ([3, 1], 1), ([0, 0], None)])
def test_a_label_with_one_event_does_not_sway_the_probe(events, expected, monkeypatch):
    """The features give the first label away, and know nothing of the second."""
    rng = np.random.default_rng(0)
    y = np.vstack([rng.random((200, 2)) < 0.3, np.arange(100)[:, None] < events]).astype(np.float32)
    h = np.column_stack([y[:, 0], rng.normal(size=300)])
    monkeypatch.setattr(features, "of_cache", lambda *_: h)
    assert Probe(None, y, n_train=200).auc(None, 32, torch.float32) == expected
