from tests.adapters.hooks import workspace
from tests.adapters.office import office

__all__ = ["office", "workspace"]
