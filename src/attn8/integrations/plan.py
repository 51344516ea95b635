"""Plans pickled by the first release name this module."""

from attn8.plans.plan import Plan

__all__ = ["Plan"]
