"""For tests with a GradScaler."""

import pytest
import torch

needs_a_scaler = pytest.mark.skipif(
    not hasattr(torch.amp, "GradScaler"), reason="no GradScaler for CPUs"
)
