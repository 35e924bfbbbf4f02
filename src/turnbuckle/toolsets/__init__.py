"""Defines toolsets: groups of tools that may change from one step to the next."""

from functools import partial
from typing import TYPE_CHECKING

from turnbuckle._lazy import refuse_import
from turnbuckle.toolsets._base import AbstractToolset, AgentToolset, FunctionToolset
from turnbuckle.toolsets._base import ToolDecorators as ToolDecorators
from turnbuckle.toolsets._wrappers import (
    ApprovalRequiredToolset,
    CombinedToolset,
    DeferredLoadingToolset,
    FilteredToolset,
    PrefixedToolset,
    PreparedToolset,
    RenamedToolset,
    SetMetadataToolset,
    WrapperToolset,
)

if not TYPE_CHECKING:
    __getattr__ = partial(refuse_import, __name__)

__all__ = [
    "AbstractToolset",
    "AgentToolset",
    "ApprovalRequiredToolset",
    "CombinedToolset",
    "DeferredLoadingToolset",
    "FilteredToolset",
    "FunctionToolset",
    "PrefixedToolset",
    "PreparedToolset",
    "RenamedToolset",
    "SetMetadataToolset",
    "WrapperToolset",
]
