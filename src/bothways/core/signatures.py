"""Signatures of users' functions."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature without requiring that the names in its annotations are defined."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)
