"""What a run writes down and shows. Only rank 0 does either."""

from abreast.tracking.folder import Folder
from abreast.tracking.progress import Progress

__all__ = ["Folder", "Progress"]
