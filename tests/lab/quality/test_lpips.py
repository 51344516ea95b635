"""Runs under make lpips-check, which has torchvision."""

import numpy as np
import pytest
import torch

from attn8.lab.quality.image_metrics import load_lpips

torchvision = pytest.importorskip("torchvision")


@torch.no_grad()
def test_lpips_grows_with_the_difference(monkeypatch):
    vgg16 = torchvision.models.vgg16
    monkeypatch.setattr(
        torchvision.models, "vgg16", lambda **_: vgg16(weights=None)
    )  # No download.
    lpips, (image, noise) = load_lpips(), np.random.default_rng(0).random((2, 32, 32, 3))
    assert 0 == lpips(image, image) < lpips(0.9 * image + 0.1 * noise, image) < lpips(noise, image)
