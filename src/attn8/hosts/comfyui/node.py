"""What ComfyUI shows of attn8, and the patch that it makes to a model."""

from typing import Any

from attn8.dispatch.caller import Caller, Notices
from attn8.hosts.comfyui.bypass import Detour
from attn8.hosts.comfyui.override import OVERRIDE, Override
from attn8.intercept.handler import Handler
from attn8.spec.checks import check_choice, checked_tolerance
from attn8.spec.method import Method
from attn8.spec.recipe import PRECISIONS


class Attn8Attention:
    DESCRIPTION = "Runs the model's attention in 8 bits with attn8."
    CATEGORY = "model_patches"
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        precision = (list(PRECISIONS), {"default": "auto"})
        tooltip = "The most error in a head, as 0.03 for 3%. Faster on large images. 0 for none."
        tolerance = {"default": 0.0, "min": 0.0, "max": 0.5, "step": 0.005, "tooltip": tooltip}
        return {
            "required": {"model": ("MODEL",), "precision": precision},
            "optional": {"tolerance": ("FLOAT", tolerance)},  # Stored workflows lack it.
        }

    def patch(self, model: Any, precision: str = "auto", tolerance: float = 0.0) -> tuple[Any]:
        check_choice("precision", precision, PRECISIONS)
        within = checked_tolerance(tolerance or None, precision)
        notices = Notices(type(getattr(model, "model", model)).__name__)
        handler = Handler(Method(precision, None, within), Caller(None, notices))
        patched = model.clone()
        options = dict(patched.model_options.get("transformer_options", {}))
        options[OVERRIDE] = Override(handler, options.get(OVERRIDE))
        wrappers = options["wrappers"] = dict(options.get("wrappers", {}))
        wrappers["apply_model"] = wrappers.get("apply_model", {}) | {"attn8": [Detour(handler)]}
        patched.model_options["transformer_options"] = options
        return (patched,)


NODE_CLASS_MAPPINGS = {"Attn8Attention": Attn8Attention}
NODE_DISPLAY_NAME_MAPPINGS = {"Attn8Attention": "attn8 attention"}
