from tests.adapters.office import office

__all__ = ["office"]
