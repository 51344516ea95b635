"""Measures the figures of docs/performance.md that attn8 bench and headline.py do not.

Usage: figures.py [PART...]
Each ratio is the median over rounds in which the arms alternate.
"""

import sys
from functools import partial

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attn8
from attn8.integrations.transformers import Attn8Cache
from attn8.lab.measure.models import load_model, load_tokenizer
from attn8.lab.measure.samples import default_text
from attn8.lab.measure.usage import peak_extra_bytes
from attn8.timing import alternate, speedup

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def race(title, rounds=15, **arms):
    """Prints each arm's speed-up over the first."""
    alternate(arms, 1)
    first, *others = alternate(arms, rounds).items()
    ratios = ", ".join(f"{name} {speedup(first[1], seconds):.3f}x" for name, seconds in others)
    print(f"{title}: over {first[0]} ({1e3 * min(first[1]):.1f} ms): {ratios}", flush=True)


def on_threads(count, call):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    call()
    torch.set_num_threads(before)


def options():
    qkv = torch.randn(3, 1, 4, 4096, 64).unbind()
    run = partial(attn8.attention, *qkv)
    race(
        "4 x 4096 x 64",
        plain=run,
        padding=partial(run, torch.arange(4096) < 4060),
        dense=partial(run, torch.rand(4096, 4096) > 0.1),
        additive=partial(run, torch.randn(4096, 4096)),
        causal=partial(run, is_causal=True),
        window_1024=partial(run, window=(512, 511)),
        window_256=partial(run, window=(128, 127)),
        bfloat16=partial(attn8.attention, *(x.bfloat16() for x in qkv)),
        float16=partial(attn8.attention, *(x.half() for x in qkv)),
    )
    head = partial(attn8.attention, *torch.randn(3, 1, 1, 8192, 64))
    race(
        "one head of 8192",
        one_thread=partial(on_threads, 1, head),
        two=partial(on_threads, 2, head),
    )
    short, long = torch.randn(3, 1, 64, 2048, 64), torch.randn(3, 1, 1, 16384, 64)
    race(
        "equal work",
        7,
        at_2k=partial(attn8.attention, *short),
        at_16k=partial(attn8.attention, *long),
    )


def rope():
    q, k, v = torch.randn(3, 1, 8, 2048, 128)
    cos, sin = torch.rand(2, 2048, 128)

    def layer(q, k, v):
        q, k = (x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin for x in (q, k))
        return attn8.attention(q, k, v, is_causal=True)

    arms = {
        name: partial(torch.compile(layer, backend=name), q, k, v) for name in ("inductor", "attn8")
    }
    race("RoPE, causal 8 x 2048 x 128", 31, **arms, eager=partial(layer, q, k, v))


def written():
    q, k, v = torch.randn(3, 1, 4, 4096, 64)
    bias, future = torch.randn(4, 4096, 4096), torch.ones(4096, 4096, dtype=torch.bool).triu(1)
    forms = {
        "plain": lambda: (q @ k.mT / 8).softmax(-1) @ v,
        "dense bias": lambda: (q @ k.mT / 8 + bias).softmax(-1) @ v,
        "causal": lambda: (q @ k.mT / 8).masked_fill(future, -torch.inf).softmax(-1) @ v,
    }

    def enabled(form):
        with attn8.enabled():
            return form()

    for name, form in forms.items():
        arms = {"float32": form, "enabled": partial(enabled, form)}
        peaks = [peak_extra_bytes(arm, q.device) // 10**6 for arm in arms.values()]
        race(f"written out, {name}, MB at the peak {peaks}", 7, **arms)


def memory():
    for dtype in (torch.float32, torch.bfloat16):
        qkv = torch.randn(3, 1, 12, 32760, 128, dtype=dtype)
        prepared = attn8.prepare(*qkv, window=(64, 64))
        running = peak_extra_bytes(prepared.run, qkv.device)
        one_step = peak_extra_bytes(partial(attn8.attention, *qkv, window=(64, 64)), qkv.device)
        sizes = qkv.nbytes + one_step, qkv.nbytes + prepared.nbytes, prepared.nbytes + running
        print(dtype, "MB in one step, while preparing, while running:", [x // 10**6 for x in sizes])


def decode():
    for heads in (32, 8):
        query, (key, value) = torch.randn(1, heads, 1, 128), torch.randn(2, 1, 8, 16384, 128)
        caches = {f"cache{bits}": attn8.KVCache(bits) for bits in (8, 4)}
        for cache in caches.values():
            cache.append(key, value)
        race(
            f"decode, {heads} query heads",
            31,
            sdpa=partial(sdpa, query, key, value, enable_gqa=True),
            **{name: partial(cache.attend, query) for name, cache in caches.items()},
            exact_grouped=partial(attn8.attention, query, key, value, enable_gqa=True),
        )


def tokens_of(name):
    tokenizer = load_tokenizer(name)
    return tokenizer(default_text(), return_tensors="pt").input_ids


def cached_generation():
    tokens, model = tokens_of(SMOL), load_model(transformers.AutoModelForCausalLM, SMOL)
    for length in (256, 1024, 8000):
        floats = model(
            tokens[:, :length], logits_to_keep=1, cache=transformers.DynamicCache()
        ).cache
        caches = {"float32": floats, "cache8": Attn8Cache(bits=8), "cache4": Attn8Cache(bits=4)}
        for index, (key, value, _) in enumerate(floats):
            for name in ("cache8", "cache4"):
                caches[name].update(key, value, index)
        steps = {name: partial(model, tokens[:, :1], cache=x) for name, x in caches.items()}
        race(f"one token at {length}", 41, **steps)


if __name__ == "__main__":
    torch.manual_seed(0)
    parts = {x.__name__: x for x in (options, rope, written, memory, decode, cached_generation)}
    with torch.no_grad():
        for name in sys.argv[1:] or parts:
            parts[name]()
