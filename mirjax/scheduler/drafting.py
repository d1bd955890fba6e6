"""How many drafts a request may have checked. Where they come from is the runtime's business."""

from typing import NamedTuple

from mirjax.config import ResolvedConfig

_LONGEST_PAUSE = 64


class Drafting(NamedTuple):
    """A request's poor checks in a row, the length at which it may draft again, and whether a check is in flight."""

    misses: int = 0
    resume_at: int = 0
    checking: bool = False

    def after(self, drafted: int, accepted: int, length: int) -> "Drafting":
        """A check is poor if under a third is accepted. One may be an edit in a copy; more double the pause."""
        if not drafted:
            return self._replace(checking=False)
        misses = min(self.misses + 1, _LONGEST_PAUSE.bit_length()) if 3 * accepted < drafted else 0
        return Drafting(misses, length + (min(2 ** (misses + 1), _LONGEST_PAUSE) if misses > 1 else 0))


def drafts_each(config: ResolvedConfig, requests: int) -> int:
    """Fewer as the batch fills, since the device then has no idle arithmetic to spend on guesses."""
    return max(min(config.most_drafts, config.check_tokens // requests - 1), 0)
