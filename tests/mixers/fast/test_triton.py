"""PoM's Triton kernels: interpreted on a CPU, compiled for an H100, and run where there is a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mixmatrix import Unsupported, UsageError, create_mixer

pytest.importorskip("triton")


def cases(*arguments, **environment):
    command = [sys.executable, Path(__file__).with_name("triton_cases.py"), *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), pytest.param("float16", 0.05, marks=pytest.mark.long)]
)
def test_outputs_and_gradients_are_the_plain_forms(dtype, tolerance):
    """On the GPU if there is one. The interpreter has no true bfloat16."""
    gaps = cases("cuda", dtype) if torch.cuda.is_available() else cases("cpu", dtype, TRITON_INTERPRET="1")
    assert len(gaps) == 7 and all(gap < tolerance for gap in gaps.values()), gaps


@pytest.mark.long
def test_the_kernels_compile_for_sm_90(tmp_path):
    sizes = cases(TRITON_CACHE_DIR=str(tmp_path))
    assert len(sizes) == 8 and min(sizes.values()) > 1000


def test_they_are_opt_in_and_never_silently_replaced():
    assert not create_mixer("pom", 8).triton
    mixer = create_mixer("pom", 8, triton=True)
    assert "never tried on a GPU" in mixer.capabilities.caveat
    with pytest.raises(Unsupported, match="needs CUDA"):
        mixer(torch.randn(1, 3, 8))
    with pytest.raises(UsageError, match="no kernel for rotary"):
        create_mixer("pom", 8, triton=True, rotary=True)
