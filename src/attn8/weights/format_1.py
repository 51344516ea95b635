"""Opens the weights of format 1, which had a step for each slice, by coding their values again.

After the header came gains and a centre for each padded input; two lists of noise, with an item for
each slice, padded to 16; and an inverse size for each padded output. Then, for each slice of each
band, came the steps of its rows, and their words of four consecutive codes, interleaved.
"""

import weakref

import torch
from torch import Tensor, UntypedStorage

from attn8.numerics.rotation import mixing
from attn8.spec.weight_format import Form
from attn8.weights import coding
from attn8.weights.validate import require_length

_SLICE, _BAND, _OFFSET, _HEADER_WORDS = 64, 16, 90, 16
_BANDS_AT_ONCE = 64
_SMALLEST_STEP = 1e-15  # The slice of a smaller one may have rounded to nothing.

# For each place in a storage: the start of what was there, and its new codes.
_Upgrades = dict[tuple[int, Form], tuple[Tensor, Tensor]]
_upgrades: "weakref.WeakKeyDictionary[UntypedStorage, _Upgrades]" = weakref.WeakKeyDictionary()


def _words(form: Form) -> list[int]:
    slices, bands = -(-form.inputs // _SLICE), -(-form.outputs // _BAND)
    padded, noise = slices * _SLICE, 2 * -(-slices // 16) * 16
    body = bands * slices * _BAND * (1 + _SLICE // 4)
    return [_HEADER_WORDS, padded, padded, noise, bands * _BAND, body]


def _decoded(codes: Tensor, form: Form, name: str) -> Tensor:
    _, gains, centre, _, inverse_sizes, body = codes.view(torch.float32).split(_words(form))
    body = body.view(-1, len(gains) // _SLICE, 1 + _SLICE // 4, _BAND)
    out: Tensor = body.new_empty(len(body), _BAND, len(gains))
    each = (x.split(_BANDS_AT_ONCE) for x in (body, inverse_sizes.view(-1, _BAND), out))
    for bands, inverse, to in zip(*each, strict=True):
        steps = bands[:, :, 0].mT
        words = bands[:, :, 1:].view(torch.uint8).unflatten(-1, (_BAND, 4))
        x = words.permute(0, 3, 1, 2, 4).flatten(-2).float().sub_(_OFFSET).mul_(steps[..., None])
        shares = (x * inverse[..., None, None]).square_().sum((2, 3))
        has_its_size = (steps < _SMALLEST_STEP).all(2) | ((shares - 1).abs() < 0.1)
        with torch.autocast(x.device.type, enabled=False):
            to.copy_(torch.addcmul(centre, (x @ mixing(_SLICE, x.device)).flatten(2), gains))
        is_bounded = words.max() <= 2 * _OFFSET and steps.min() >= 0 and gains.all()
        if not (is_bounded and has_its_size.all() and to.isfinite().all()):
            raise ValueError(f"{name} is damaged; copy or convert it again")
    return out.flatten(0, 1)[: form.outputs, : form.inputs]


@torch.no_grad()
def upgraded(codes: Tensor, form: Form, name: str) -> Tensor:
    size = 4 * sum(_words(form))
    require_length(codes, max(1, form.experts) * size, form, name)
    new = codes.new_empty(form.nbytes)
    for old, own in zip(codes.split(size), new.split(form.matrix_bytes), strict=True):
        if not codes.is_meta:
            coding.encode_matrix(_decoded(old, form, name), form, own)
    return new


def current(codes: Tensor, form: Form) -> Tensor:
    """Codes in today's format. Older ones are upgraded once, since a program passes them often."""
    if codes.numel() in (form.nbytes, form.bytes_at(4)):
        return codes
    known = _upgrades.setdefault(codes.untyped_storage(), {})
    place = int(codes.storage_offset()), form
    # Other weights have other gains or sizes.
    starts = codes.tensor_split(max(1, form.experts))
    start = torch.cat([x[: 4 * sum(_words(form)[:-1])] for x in starts])
    if codes.is_meta or place not in known or not torch.equal(known[place][0], start):
        with torch.inference_mode(codes.is_inference()):
            known[place] = start, upgraded(codes, form, "a stored weight")
    return known[place][1]
