"""Pickles that name a class by the module that it had in an earlier release."""

import pickle

import pytest

import hvdbind.numpy as hvd


def test_an_elastic_state_is_found_at_its_old_path():
    assert pickle.loads(b"chvdbind.training.elastic\nObjectState\n.") is hvd.elastic.ObjectState


def test_a_path_that_never_was_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(b"chvdbind.training.plastic\nObjectState\n.")
