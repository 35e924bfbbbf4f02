from tests.runtimes.clis.rig import rig

__all__ = ["rig"]
