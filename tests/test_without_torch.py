"""A stand-in for torch is on the path, and for transformers one that asks for it on import."""

import sys
from unittest import mock

import pytest

from moe_jax import without_torch
from moe_jax.hf.auto_tokenizer import import_transformers


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    (tmp_path / "torch.py").touch()
    (tmp_path / "transformers.py").write_text(
        "from importlib.util import find_spec\nsees_torch = find_spec('torch') is not None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(without_torch, "_is_unneeded", False)
    with mock.patch.dict(sys.modules):
        sys.modules.pop("torch", None)
        sys.modules.pop("transformers", None)
        yield


@pytest.mark.parametrize("is_command", [False, True])
def test_only_a_command_hides_torch_and_only_from_transformers(stand_ins, is_command):
    if is_command:
        without_torch.declare_torch_unneeded()
    assert import_transformers.__wrapped__().sees_torch is not is_command
    assert "torch" not in sys.modules
