"""What every engine reports of one batch."""

from typing import NamedTuple

import numpy as np


class Run(NamedTuple):
    """Tokens a second over the whole batch, and the tokens that it generated."""

    prefill_rate: float
    decode_rate: float
    tokens: np.ndarray
