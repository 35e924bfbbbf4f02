"""Defines toolsets: groups of tools that may change from one step to the next."""

from typing import TYPE_CHECKING

from turnbuckle._lazy import lazy_exports
from turnbuckle.toolsets._base import AbstractToolset, AgentToolset, FunctionToolset
from turnbuckle.toolsets._base import ToolDecorators as ToolDecorators

if TYPE_CHECKING:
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
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "turnbuckle.toolsets._wrappers": (
                "ApprovalRequiredToolset CombinedToolset DeferredLoadingToolset FilteredToolset "
                "PrefixedToolset PreparedToolset RenamedToolset SetMetadataToolset WrapperToolset"
            )
        },
    )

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
