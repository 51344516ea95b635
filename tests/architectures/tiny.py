"""A small random model of any transformers type, with inputs that it takes."""

import inspect
import re

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

TOKENS, PADDING = 40, 11
_MOST_PARAMETERS = 60e6

_DEPTHS = {
    r"(num_|n_)?(\w+_)?(hidden_)?layers?|depth|num_blocks": 2,
    r"(\w+_)?(ffn_dim|intermediate_size|ffn_hidden_size|mlp_dim)|d_ff|n_inner|dff|d_inner": 64,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window|attention_chunk_size|attention_window|local_attention|window_size": 16,
    r"(\w+_)?vocab_size(_per_layer_input)?": 320,
    r"index_topk|mamba_d_state|mamba_chunk_size|laurel_rank|hidden_size_per_layer_input": 16,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_WIDTH = r"hidden_size|d_model|n_embd|embed_dim|embedding_size|emb_dim|dim|\w+_hidden_size"
_HEAD_COUNT = r"(num_|n_)(attention_)?heads?|(en|de)coder_(num_)?attention_heads"
_WIDTHS = {
    _WIDTH: 64,
    r"word_embed_proj_dim|q_lora_rank|kv_lora_rank": 64,
    _HEAD_COUNT: 4,
    r"(global_)?head_dim|d_kv|d_head|kv_channels|v_head_dim": 16,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
}
# Some defaults are None, though the model needs a number.
_UNSET = {
    "vocab_size": 320, "num_key_value_heads": 2, "pad_token_id": 0, "num_experts_per_tok": 2,
    "n_routed_experts": 4, "n_shared_experts": 1, "head_dim": 16,
}  # fmt: skip
_HALF_ROTARY = {"partial_rotary_factor": 0.5}
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 310}},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 64},
    "glm4v_text": _HALF_ROTARY,
    "glm4v_moe_text": {"head_dim": 128},
    "glm_image_text": _HALF_ROTARY,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
}
_PER_LAYER = ("layer_types", "layers_block_type", "block_types", "mlp_layer_types")
_HEADS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)


def kinds():
    return sorted({kind for names in _HEADS for kind in names})


def _shrunk(config, rules, key_heads, keeps_depth):
    """The arguments that make a smaller config of this class."""
    settings, changes = vars(config), {}
    for name, old in settings.items():
        if isinstance(old, transformers.PreTrainedConfig):
            inner = _shrunk(old, rules, key_heads, keeps_depth)
            changes[name] = {"model_type": old.model_type, **inner}
        elif name == "depths" and old:
            changes[name] = [min(depth, 2) for depth in old]
        elif old is None and name in _UNSET and rules.get("fills"):
            changes[name] = _UNSET[name]
        elif type(old) is not int:
            continue
        elif re.fullmatch(r"num_(\w+_)?(key_value|kv)_heads", name) and key_heads:
            changes[name] = min(old, key_heads)
        elif name.endswith(("token_id", "token_index")):
            changes[name] = old if old < 320 else 300 + old % 20
        elif not (keeps_depth and name.endswith("layers")):
            for pattern, new in rules.items():
                if re.fullmatch(pattern, name):
                    changes[name] = min(old, new)
                    break
    # Every kind of layer stays.
    lists = {name: settings[name] for name in _PER_LAYER if isinstance(settings.get(name), list)}
    if lists and not keeps_depth and "num_hidden_layers" in changes:
        layers = list(dict.fromkeys(zip(*lists.values(), strict=False)))
        layers *= 2 if len(layers) == 1 else 1
        changes |= dict(zip(lists, map(list, zip(*layers, strict=True)), strict=True))
        changes["num_hidden_layers"] = len(layers)
    return changes | _SPECIAL.get(config.model_type, {})


def _recipes(kind):
    usual = transformers.AutoConfig.for_model(kind)
    narrow = _DEPTHS | _WIDTHS
    whole_heads = {rule: n for rule, n in narrow.items() if "head_dim" not in rule}
    # Sections of a rotary embedding often assume heads of 128.
    two_heads = _DEPTHS | {_WIDTH: 256, _HEAD_COUNT: 2, "mamba_n_heads": 8}
    filled = narrow | {"fills": True}
    for rules, key_heads in (
        (narrow, 2), (narrow, 4), (filled, 4), (whole_heads, 4), (two_heads, 2), (_DEPTHS, None),
    ):  # fmt: skip
        for keeps_depth in (False, True):
            yield _shrunk(usual, rules, key_heads, keeps_depth)
    yield {}


def build(kind, name, changes, implementation=None):
    """The same weights whatever the implementation."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_copied(changes))
    cls = getattr(transformers, name)
    model = cls._from_config(config, attn_implementation=implementation, dtype=torch.float32)
    return model.eval() if model.device.type == "meta" else _made_to_attend(model.eval())


def _copied(changes):
    return {name: _copied(x) if isinstance(x, dict) else x for name, x in changes.items()}


@torch.no_grad()
def _made_to_attend(model):
    """The usual initial weights give flat attention that hardly reaches the output."""
    torch.manual_seed(0)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight.normal_(0, module.in_features**-0.5)
        elif isinstance(module, transformers.Conv1D):
            module.weight.normal_(0, len(module.weight) ** -0.5)
        for name, x in module.named_parameters(recurse=False):
            if re.search("sink|lambda|gamma|scale|relative|rel_pos", name) and x.abs().max() < 0.2:
                x.uniform_(0.5, 1)
    return model


def _inputs(model):
    """Guesses, the fullest first."""
    torch.manual_seed(1)
    takes = set(inspect.signature(model.forward).parameters)
    config = model.config
    vision = getattr(config, "vision_config", config)
    tokens = torch.randint(4, 30, (2, TOKENS))
    text = {"input_ids": tokens} if "input_ids" in takes else {}
    decoded = {"decoder_input_ids": tokens[:, :20]} if "decoder_input_ids" in takes else {}
    others = []
    size = getattr(vision, "image_size", None) or 224
    size = (size, size) if isinstance(size, int) else tuple(size)
    pixels = torch.randn(2, getattr(vision, "num_channels", 3), *size[-2:])
    video = pixels[:, None].repeat(1, getattr(vision, "num_frames", None) or 2, 1, 1, 1)
    for name, guesses in {
        "pixel_values": [pixels, video],
        "pixel_values_videos": [video],
        "input_values": [
            torch.randn(2, 16000),
            torch.randn(2, 1, 48000),
            torch.randn(2, 1024, 128),
        ],
        "input_features": [
            torch.randn(2, *shape)
            for bins in (80, 128, 160)
            for shape in ((bins, 3000), (400, bins))
        ],
    }.items():
        others += [{name: x} for x in guesses if name in takes]
    if "grid_thw" in takes:  # Patches of two images, end to end.
        first = next(iter(inspect.signature(model.forward).parameters))
        for frames in (2, 1):
            patches = torch.randn(128, 3 * frames * vision.patch_size**2)
            others.append({first: patches, "grid_thw": torch.tensor([[1, 8, 8]] * 2)})
    for other in [*others, {}]:
        for given in ({**text, **other}, other):
            if given:
                yield given | decoded


def find(kind):
    """The class's name, the config's changes and the inputs of a model that runs, or None."""
    names = [names[kind] for names in _HEADS if kind in names]
    names = dict.fromkeys(name if isinstance(name, str) else name[0] for name in names)
    try:
        recipes = list(_recipes(kind))
    except Exception:
        return None
    for changes in recipes:
        for name in names:
            try:
                with torch.device("meta"):
                    if build(kind, name, changes).num_parameters() > _MOST_PARAMETERS:
                        continue
                model = build(kind, name, changes)
                guesses = list(_inputs(model))
            except Exception:
                continue
            for inputs in guesses:
                if _runs(model, inputs):
                    return name, changes, inputs
    return None


@torch.no_grad()
def _runs(model, inputs):
    try:
        return all(x.isfinite().all() for x in floats(model(**inputs)))
    except Exception:
        return False


def floats(output):
    """The tensors of a model's output, less its cache."""
    if isinstance(output, torch.Tensor):
        return [output.float()]
    parts = output.values() if isinstance(output, dict) else output
    is_a_nest = isinstance(output, dict | tuple | list)
    return [x for part in parts for x in floats(part)] if is_a_nest else []
