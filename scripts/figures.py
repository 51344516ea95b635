"""Measures the figures of docs/performance.md that attn8 bench does not.

Usage: figures.py [PART...]
Each ratio is the median over rounds in which the arms alternate.
"""

import copy
import sys
from functools import partial

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attn8
from attn8.integrations.transformers import Attn8Cache
from attn8.measure.hub import quieten_transformers
from attn8.measure.timing import alternate, speedup
from attn8.measure.usage import peak_extra_bytes
from attn8.quality.demo import load_model, load_photograph
from attn8.quality.media import as_pixels
from attn8.quality.text import default_text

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


def memory():
    for dtype in (torch.float32, torch.bfloat16):
        qkv = torch.randn(3, 1, 12, 32760, 128, dtype=dtype)
        prepared = attn8.prepare(*qkv, window=(64, 64))
        running = peak_extra_bytes(prepared.run, qkv.device)
        one_step = peak_extra_bytes(partial(attn8.attention, *qkv, window=(64, 64)), qkv.device)
        sizes = qkv.nbytes + one_step, qkv.nbytes + prepared.nbytes, prepared.nbytes + running
        print(dtype, "MB in one step, while preparing, while running:", [x // 10**6 for x in sizes])


def decode():
    query, (key, value), cache = (
        torch.randn(1, 32, 1, 128),
        torch.randn(2, 1, 8, 16384, 128),
        attn8.KVCache(),
    )
    cache.append(key, value)
    print(f"cache: {cache.nbytes / (2 * key.nbytes):.1%} of float32")
    for dtype in (torch.float32, torch.bfloat16):
        q, k, v = (x.to(dtype) for x in (query, key, value))
        arms = {"sdpa": partial(sdpa, q, k, v, enable_gqa=True), "cache": partial(cache.attend, q)}
        race(
            f"decode, {dtype}",
            **arms,
            exact_grouped=partial(attn8.attention, q, k, v, enable_gqa=True),
        )


def applied_twin(model):
    twin = copy.deepcopy(model)
    twin.load_state_dict(model.state_dict(), assign=True)
    return attn8.apply(twin)


def vision():
    vit = transformers.AutoModel.from_pretrained("google/vit-base-patch16-224")
    for model, size, rounds in ((vit, 224, 21), (load_model(), 728, 5), (load_model(), 896, 5)):
        pixels, twin = as_pixels(load_photograph(None, size)), applied_twin(model)
        cosine = torch.cosine_similarity(model(pixels).pooler_output, twin(pixels).pooler_output)
        title = f"{model.name_or_path} at {size} px, cosine {cosine.item():.5f}"
        race(title, rounds, sdpa=partial(model, pixels), auto=partial(twin, pixels))


def generation():
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)(
        default_text(), return_tensors="pt"
    ).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    settings = {
        "inputs": tokens[:, :8],
        "min_new_tokens": 12,
        "max_new_tokens": 12,
        "do_sample": False,
    }
    race(
        "12 tokens",
        sdpa=partial(model.generate, **settings),
        auto=partial(applied_twin(model).generate, **settings),
    )

    context, caches = (
        tokens[:, :4096],
        {"float32": transformers.DynamicCache(), "attn8": Attn8Cache()},
    )
    for name, cache in caches.items():
        print(
            name,
            "cache: perplexity",
            model(context, labels=context, past_key_values=cache).loss.exp().item(),
        )
    race(
        "one token at 4k",
        31,
        **{name: partial(model, tokens[:, :1], past_key_values=x) for name, x in caches.items()},
    )


if __name__ == "__main__":
    quieten_transformers()
    torch.manual_seed(0)
    parts = {part.__name__: part for part in (options, rope, memory, decode, vision, generation)}
    with torch.no_grad():
        for name in sys.argv[1:] or parts:
            parts[name]()
