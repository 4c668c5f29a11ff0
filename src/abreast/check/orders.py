"""What a check tells the probes, and the files through which they answer."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

VARIABLE = "ABREAST_CHECK"


@dataclass(frozen=True)
class Orders:
    folder: Path
    workers: int
    """How many were asked for, also of a script that starts its own."""
    seconds: float
    """Of training, after which the job is stopped."""
    steps: int | None
    shorten: bool
    cpu: bool

    def encode(self) -> str:
        return json.dumps(asdict(self), default=os.fspath)

    @classmethod
    def decode(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"folder": Path(fields["folder"])})

    @property
    def began(self) -> Path:
        """Exists once some rank has begun to train."""
        return self.folder / "began"

    @property
    def spawns(self) -> Path:
        """Exists if the script starts its own workers, although several copies of it were started."""
        return self.folder / "spawns"

    def parked(self, process: int | str) -> Path:
        """Exists once that process has used up its steps or its time."""
        return self.folder / f"{process}.parked"
