"""A paged layer holds what transformers' own would, once, and never moves it."""

import copy
import pickle

import pytest
import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from riffle8.pages import PAGE_TOKENS
from riffle8.runtime.cache import PagedLayer, paged


def both(make, prompt_length, steps):
    """A paged layer and a plain one, after the same tokens."""
    ours, theirs = make(), make()
    states = torch.randn(2, 2, 3, prompt_length + steps, 8)
    for layer in (ours, theirs):
        layer.update(*states[..., :prompt_length, :])
    for at in range(prompt_length, prompt_length + steps):
        theirs.update(*states[..., at : at + 1, :])
        paged(ours).make_room()
        for place, new in zip(ours.slabs[-1].between(at, at + 1), states, strict=True):
            place.copy_(new[:, :, at : at + 1])
        ours.advance()
    return ours, theirs


def tokens_held(layer):
    return sum(each.keys.shape[2] for each in layer.slabs)


@pytest.mark.parametrize("prompt_length", [1, 127, 128, 300])
@pytest.mark.parametrize("window", [None, 5, 200])
def test_it_reads_as_transformers_layer(prompt_length, window):
    make = DynamicLayer if window is None else lambda: DynamicSlidingWindowLayer(window)
    ours, theirs = both(make, prompt_length, 260)
    assert (ours.get_seq_length(), ours.get_mask_sizes(1)) == (
        theirs.get_seq_length(),
        theirs.get_mask_sizes(1),
    )
    assert isinstance(ours, PagedLayer)
    assert torch.equal(ours.keys, theirs.keys)
    assert torch.equal(ours.values, theirs.values)
    assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())


def test_the_prompt_stays_where_it_is_and_little_room_is_spare():
    layer = DynamicLayer()
    address = layer.update(*torch.randn(2, 1, 2, 1000, 8))[0].data_ptr()
    for _ in range(500):
        paged(layer).make_room()
        layer.advance()
    assert layer.slabs[0].keys.data_ptr() == address
    assert tokens_held(layer) < 1500 + 2 * PAGE_TOKENS


def test_a_window_bounds_the_memory():
    ours, _ = both(lambda: DynamicSlidingWindowLayer(200), 1000, 700)
    assert tokens_held(ours) <= 200 + 2 * PAGE_TOKENS


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.crop(-3),
        lambda layer: layer.reorder_cache(torch.tensor([1, 1])),
        lambda layer: layer.batch_select_indices(torch.tensor([1])),
        lambda layer: layer.update(*torch.ones(2, 2, 3, 4, 8)) and None,
        lambda layer: setattr(layer, "keys", torch.ones(2, 3, 134, 8)),
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
    ],
)
def test_whatever_transformers_does_to_a_layer_works(change):
    ours, theirs = (change(each) or each for each in both(DynamicLayer, 130, 4))
    assert type(ours) is DynamicLayer
    assert torch.equal(ours.keys, theirs.keys)
    assert torch.equal(ours.values, theirs.values)
