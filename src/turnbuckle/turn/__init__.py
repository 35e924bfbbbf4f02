"""The frozen data of a turn and the protocols between its parts. Nothing here does I/O."""
