"""Size limits, which are checked before anything is allocated. See docs/reference/prototxt.md."""

from __future__ import annotations

from caffepg.errors import CaffePGError

TEXT_BYTES = 2**20  # a prototxt or a config file
MODEL_BYTES = 2**30  # a caffemodel
NESTING = 32  # braces in a prototxt, or levels in a config file
LAYERS = 2_000
DIMENSION = 2**24  # any integer in a layer; float32 holds indices exactly up to here
BLOB_VALUES = 2**28  # one blob, or all of a net's parameters
NET_VALUES = 2**30  # all of a net's blobs at its batch size
BUFFER_BYTES = 2**33  # a rollout, or a sample from a replay buffer
LOGGED_BYTES = 2**31  # the transitions that the option `demos` names
SLOTS = 2**16
EPISODE_STEPS = 10**6  # an episode that has to be played to its end
STUCK_STEPS = 2_000  # evaluation steps without a new observation, if the env has no time limit
REPLAYED_STEPS = 10**5  # an unfinished episode whose actions a checkpoint keeps
PROBE_SECONDS = 60  # to load and try a net


def check(what: str, size: int, limit: int, unit: str, advice: str = "") -> None:
    """Raise CaffePGError if `size` is above `limit`. The other arguments word the message."""
    if size > limit:
        tail = f"; {advice}" if advice else ""
        raise CaffePGError(f"{what} has {size:,} {unit}, and the limit is {limit:,}{tail}")


def check_episode(steps: int) -> None:
    check("an episode", steps, EPISODE_STEPS, "steps", "give the env a time limit")
