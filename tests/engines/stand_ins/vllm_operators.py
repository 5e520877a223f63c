"""The compiled operators of vLLM's CPU engine, in plain torch. Attention is causal, and paged."""

import itertools

import torch


def find_slots(table, requests, starts, positions):
    pages, slots, size = table.block_table.gpu, table.slot_mapping.gpu, table.block_size
    for request, (first, end) in enumerate(itertools.pairwise(starts[: requests + 1].tolist())):
        own = positions[first:end]
        slots[first:end] = pages[request][own // size] * size + own % size


def _write_cache(keys, values, key_pages, value_pages, slots, *_):
    """The pages are `[page, head, token, channel]`. A negative slot is padding."""
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            page, offset = divmod(slot, key_pages.shape[2])
            key_pages[page, :, offset], value_pages[page, :, offset] = keys[token], values[token]


def _attend(
    queries, key_pages, value_pages, out, starts, lengths, scale, causal, alibi, window, pages, cap,
    *_,
):  # fmt: skip
    assert causal
    assert alibi is None
    page_size, group = key_pages.shape[2], queries.shape[1] // key_pages.shape[1]
    for request, length in enumerate(lengths.tolist()):
        own = slice(*starts[request : request + 2].tolist())
        seen = torch.arange(length)
        where = pages[request, seen // page_size].long(), slice(None), seen % page_size
        keys, values = (
            each[where].float().repeat_interleave(group, 1) for each in (key_pages, value_pages)
        )
        scores = torch.einsum("qhc,khc->hqk", queries[own].float(), keys) * scale
        scores = cap * torch.tanh(scores / cap) if cap else scores
        age = seen[length - scores.shape[1] :, None] - seen
        is_hidden = (age < 0) | (age >= (window if window and window > 0 else length))
        weights = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
        out[own] = torch.einsum("hqk,khc->qhc", weights, values)


def _route(weights, choices, _rows, logits, renormalize, *_):
    best = torch.topk(torch.softmax(logits, -1, dtype=torch.float32), choices.shape[-1])
    choices[:] = best.indices
    weights[:] = torch.nn.functional.normalize(best.values, 1) if renormalize else best.values


def _sample(logits, _seeds):
    return torch.multinomial(logits.float().softmax(-1), 1)[:, 0]


def install():
    core = torch.ops._C
    core.init_cpu_memory_env = lambda *_: None
    core.get_scheduler_metadata = lambda *_: torch.zeros(0)
    core.cpu_attn_reshape_and_cache = _write_cache
    core.cpu_attention_with_kv_cache = _attend
    core.greedy_argmax = lambda logits: torch.argmax(logits, -1)
    core.fused_gumbel_argmax = _sample
    core.silu_and_mul = NotImplemented  # vLLM 0.26 looks it up, and calls torch's all the same
    torch.ops._moe_C.topk_softmax = _route
