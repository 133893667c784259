"""What `perfkit report` and `perfkit doctor` tell the study in a notebook that they run."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from perfkit.runs.records import plain
from perfkit.spec.options import CONFIGURATION_VARIABLE


@dataclass(frozen=True)
class RunConfiguration:
    """It travels in an environment variable. In JupyterLab, every field has its default.

    record_to, replay_from: the run file to write, or the one to replay in place of measuring.
    doubts_to: a file to which a replay adds a line for whatever is missing, stale or unknown.
    compiles: a replay may compile kernels, to compare their machine code with the recording's.
    kernels_to, card: a file to which a replay adds the kernels that it would need on that card.
    quick: each sweep takes few rounds, at its first shape only.
    explain: each sweep is explained, unless it says otherwise.
    piped: messages go to a file or a pipe, which progress bars would litter.
    notebook: the notebook's path in the project.
    """

    record_to: str | None = None
    replay_from: str | None = None
    doubts_to: str | None = None
    compiles: bool = False
    kernels_to: str | None = None
    card: dict[str, Any] = field(default_factory=dict)
    quick: bool = False
    explain: bool = False
    piped: bool = False
    notebook: str = ""
    parameters: dict[str, object] = field(default_factory=dict)

    def as_environment(self) -> dict[str, str]:
        return {CONFIGURATION_VARIABLE: json.dumps({k: plain(v) for k, v in vars(self).items()})}

    @classmethod
    def from_environment(cls) -> "RunConfiguration":
        return cls(**json.loads(os.environ.get(CONFIGURATION_VARIABLE, "{}")))
