"""One process of test_distributed.py. Usage: diffusers_ranks.py STORE RANK SIZE"""

import copy
import sys
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.models.attention_dispatch import dispatch_attention_fn

import attn8
import attn8.integrations.diffusers
from attn8.numerics.metrics import relative_error
from oracle import attention64, head_error, inputs

RANK, SIZE = map(int, sys.argv[2:])
EVEN = [{"ring_degree": SIZE}, {"ulysses_degree": SIZE}]
UNEVEN = [
    {"ring_degree": SIZE, "ring_anything": True},
    {"ulysses_degree": SIZE, "ulysses_anything": True},
]


def flux(text, image):
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=32,
        num_attention_heads=SIZE * 2, joint_attention_dim=16, pooled_projection_dim=16,
        axes_dims_rope=(8, 12, 12),
    )  # fmt: skip
    arguments = (
        torch.randn(2, image, 4),
        torch.randn(2, text, 16),
        torch.randn(2, 16),
        torch.ones(2),
    )
    return model.eval(), (*arguments, 9 * torch.rand(image, 3), torch.zeros(text, 3))


def wan(height):
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=SIZE * 2, attention_head_dim=24, in_channels=4, out_channels=4,
        text_dim=16, freq_dim=32, ffn_dim=32, num_layers=1, rope_max_seq_len=32,
    )  # fmt: skip
    return model.eval(), (
        torch.randn(1, 4, 5, height, 22),
        torch.tensor([3]),
        torch.randn(1, 7, 16),
    )


def in_parallel(model, method):
    model = copy.deepcopy(model)
    model.set_attention_backend("attn8")
    # diffusers divides by the number of accelerators.
    with mock.patch("torch.accelerator.device_count", return_value=1):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(**method))
    return model


def check_model(model, arguments, method):
    want, parallel = model(*arguments, return_dict=False)[0], in_parallel(model, method)
    # Exact attention shows a misplaced token that 8 bits' error would hide.
    for options, bound in (({"precision": "exact"}, 1e-5), ({"backend": "cpu"}, 0.005)):
        with attn8.record() as calls:
            got = attn8.apply(parallel, **options)(*arguments, return_dict=False)[0]
        assert relative_error(got, want) < bound, (method, options)
        assert {call.backend for call in calls} == {options.get("backend", "torch")}


def check_masks(model, method, tokens):
    config = in_parallel(model, method)._parallel_config
    q, k, v = inputs(tokens, tokens, 32, heads=SIZE * 2, batch=2)
    seen = torch.rand(2, 1, 1, tokens) > 0.3
    seen[1, ..., : tokens - tokens // SIZE] = False  # All the keys but one rank's.
    biases = torch.randn(2, SIZE * 2, 1, tokens).where(seen, torch.finfo(torch.float32).min)

    def own(x, axis):
        return x.tensor_split(SIZE, axis)[RANK]

    def attend(mask):
        shards = (own(x, 2).transpose(1, 2) for x in (q, k, v))
        out = dispatch_attention_fn(*shards, mask, backend="attn8", parallel_config=config)
        return out.transpose(1, 2)

    for mask, given in ((seen, seen), (seen, seen[:, 0, 0]), (biases, biases)):
        assert head_error(attend(own(given, -1)), own(attention64(q, k, v, mask)[0], 2)) < 0.03
    for mask in (seen, own(seen, 3).expand(-1, -1, own(q, 2).shape[2], -1)):
        with pytest.raises(ValueError, match="this rank's keys"):
            attend(mask)


def uneven_all_gather(parts, own, group):
    """diffusers gathers a model's output so. NCCL allows it, and gloo does not."""
    parts[RANK].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, rank, group)


dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=RANK, world_size=SIZE)
torch.manual_seed(0)
with torch.no_grad():
    for method in EVEN:
        check_model(*flux(12, 300), method)
        check_model(*wan(12), method)
        check_masks(flux(1, 1)[0], method, 300)
        model, arguments = flux(13, 301)
        with pytest.raises(AssertionError, match="divisible"):
            in_parallel(model, method)(*arguments, return_dict=False)
    dist.all_gather = uneven_all_gather
    for method in UNEVEN:
        check_model(*flux(13, 301), method)
        check_model(*wan(14), method)
        check_masks(flux(1, 1)[0], method, 301)
model, arguments = wan(12)
with pytest.raises(NotImplementedError, match="no gradients"):
    in_parallel(model, EVEN[1])(*arguments, return_dict=False)[0].sum().backward()
dist.destroy_process_group()
print("checked")
