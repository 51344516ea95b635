"""Models stored by the first release name this module."""

from attn8.intercept.site import Site

__all__ = ["Site"]
