"""What kind of runner a module needs. Nothing here changes a module."""

import re
from collections import Counter

from torch import nn

from attn8.hosts.patch import Role, has_own_forward, patch_of
from attn8.hosts.source import Reading, is_torchs_own, read
from attn8.weights import layers
from attn8.weights.layers import Use

LINEAR = "linear"
HEAD = "vocabulary head"
PRODUCTS = "products"  # Its own code multiplies by its weights, as experts do.
OF_WEIGHTS = (LINEAR, HEAD, PRODUCTS)
MULTI_HEAD = "multi-head attention"
ENCODER_LAYER = "encoder layer"
WATCHED = "watched"  # Its own code may compute attention.
UNWATCHED = "unwatched"  # It computes none, so interception is turned off inside it.
UNWRAPPED = "unwrapped"  # It needs only a handler, which transformers' lookup of attention finds.

_LISTS = (nn.ModuleList, nn.Sequential)
_FOLDABLE = re.compile(r"GroupNorm|RMS_norm|Upsampl")
_MOST_ATTENDING = 3  # Self-attention, cross-attention, and the block's own code.


def classify_weights(module: nn.Module, use: Use, is_coded: bool) -> Role | None:
    """Of a module whose weights 8 bits suit. None if another library's forward is in the way."""
    patch = patch_of(module)
    is_reached = (patch is not None and patch.role.kind in (LINEAR, HEAD)) or not has_own_forward(
        module
    )
    if use.kind == layers.OWN_CODE or (is_coded and not is_reached):
        return Role(PRODUCTS)
    return Role(HEAD if use.kind == layers.HEAD else LINEAR) if is_reached else None


def blocks_among(modules: dict[str, nn.Module], roles: dict[str, Role]) -> list[str]:
    """The items of lists that hold attention and linear layers in 8 bits, or else such a root."""
    attending, multiplying = Counter[str](), Counter[str]()
    for name, role in roles.items():
        attends = role.asks or role.kind in (WATCHED, MULTI_HEAD)
        for counts in [attending] * attends + [multiplying] * (role.kind == LINEAR):
            parts = name.split(".")
            counts.update({".".join(parts[:depth]) for depth in range(len(parts) + 1)})
    root = next(iter(modules))
    fitting = [x for x in modules if attending[x] and multiplying[x] > 1]
    items = [
        x for x in fitting if isinstance(modules.get(x.rpartition(".")[0]), _LISTS) and x != root
    ]
    # Code that cannot be read counts as attending, and a block of diffusers has much of it.
    holders = {x.rsplit(".", depth)[0] for x in items for depth in range(1, x.count(".") + 1)}
    items = [x for x in items if attending[x] <= _MOST_ATTENDING or x not in holders]
    return items or [root] * (root in fitting and attending[root] <= _MOST_ATTENDING)


def stacks_among(modules: dict[str, nn.Module], blocks: list[str]) -> list[str]:
    """The modules whose forward may loop over several blocks: their list, or else its holder."""
    lists = Counter(x.rpartition(".")[0] for x in blocks if x != next(iter(modules)))
    found = (
        name if isinstance(modules[name], nn.Sequential) else name.rpartition(".")[0]
        for name, count in lists.items()
        if count > 1
    )
    return [
        x
        for x in found
        if x in modules and x not in blocks and not isinstance(modules[x], nn.ModuleList)
    ]


def holders_of(convolutions: list[str], modules: dict[str, nn.Module]) -> list[str]:
    """The modules around several of these. A caller may start at any, as `decode` does."""
    counts = Counter[str]()
    for parts in (name.split(".") for name in convolutions):
        counts.update({".".join(parts[:depth]) for depth in range(len(parts))})
    lists = nn.ModuleList | nn.ModuleDict
    return [x for x in modules if counts[x] > 1 and not isinstance(modules[x], lists)]


def foldable_beside(convolutions: list[str], modules: dict[str, nn.Module]) -> list[str]:
    parents = {name.rpartition(".")[0] for name in convolutions}
    return [
        name
        for name, module in modules.items()
        if {name, name.rpartition(".")[0]} & parents and _FOLDABLE.search(type(module).__name__)
    ]


def wrapped(role: Role | None) -> Role:
    """The same, of a kind that has a runner."""
    role = role or Role(UNWATCHED)
    return role._replace(kind=UNWATCHED if role.kind == UNWRAPPED else role.kind)


def classify(module: nn.Module, is_root: bool, is_under_watch: bool) -> Role | None:
    """Of any other module. None for one that needs nothing."""
    is_torchs, has_children = is_torchs_own(module), any(True for _ in module.children())
    reading = Reading() if is_torchs else read(module)
    may_attend = reading.may_call_sdpa or reading.may_write_out
    if isinstance(module, nn.MultiheadAttention):
        return Role(MULTI_HEAD, watches=True)
    if isinstance(module, nn.TransformerEncoderLayer):
        return Role(ENCODER_LAYER, watches=may_attend)
    if may_attend:
        kind = WATCHED
    elif is_root or isinstance(module, nn.TransformerEncoder):
        kind = UNWATCHED  # An encoder zeroes its padding only if it sees no mode.
    elif is_torchs:
        return None
    elif is_under_watch and has_children:
        kind = UNWATCHED  # Every intercepted op costs time, and it has more than a few.
    elif reading.asks_for_a_function or has_children or list(module.parameters()):
        kind = UNWRAPPED
    else:
        return None  # An activation function's module may be one that every model shares.
    return Role(
        kind, reading.may_call_sdpa, reading.asks_for_a_function, reading.writes_attention_out
    )
