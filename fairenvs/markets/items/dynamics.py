"""The random streams, and the inputs and feedback of the policies, of the markets that show items."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairenvs.core.arrays import Floats, Ints

GROUP_STREAM, CLICK_STREAM = 0, 1


class ItemInput(NamedTuple):
    """What a compiled featuring policy knows when it acts."""

    group: int  # the observed group under `full` access, and otherwise 0
    available_items: Ints  # ascending; all items except in a replayed log


class ContextInput(NamedTuple):
    """What a compiled contextual policy knows when it acts. It never includes the group."""

    features: NDArray[np.float32]
    available_items: Ints  # ascending; all items except in a replayed log


class Slate(NamedTuple):
    """The action of a compiled contextual policy. Without numba's runtime, a function cannot return a bare array."""

    items: Ints  # by position


class SlateFeedback(NamedTuple):
    """What a compiled contextual policy learns after it has acted."""

    group: int  # 0 without access to it
    features: NDArray[np.float32]
    slate: Ints
    clicks: Floats  # by position
