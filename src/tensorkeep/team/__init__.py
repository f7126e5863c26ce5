"""How the processes of a job agree. Nothing here knows of tensors, files or frameworks.

They talk through the key-value store that their framework already has, and never through the collectives
of the training loop. So a call may go on in the background, and no wait is without a limit.
"""

from tensorkeep.team.board import Board
from tensorkeep.team.calls import Call
from tensorkeep.team.teams import ALONE, Team

__all__ = ["ALONE", "Board", "Call", "Team"]
