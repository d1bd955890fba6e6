"""A fingerprint follows what code does, and a qualified name follows where it is defined.

`tests/tools/sweeps/test_reuse.py` has the many ways in which code can read a value.
"""

import functools
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import mirjax
from mirjax.fingerprint import describe, digest, fingerprint_code, qualified_name
from support.engines import engine, greedy

ATTENTION = """
SCALE = 2
class Scaled:
    def __init__(self, layers): self.layers = frozenset(layers)
    def attend(self, q): return q * SCALE if "a" in self.layers else q
code = Scaled(["a", "b", "c"])
"""


def defined(source, module="__main__"):
    names = {"__name__": module}
    exec(textwrap.dedent(source), names)
    return names["code"]


@pytest.mark.parametrize(
    ("old", "new"),
    [("SCALE = 2", "SCALE = 3"), ("q * SCALE", "q + SCALE"), ('"b", "c"', '"b"')],
    ids=["a_global", "a_method", "an_attribute"],
)
def test_an_edit_changes_the_fingerprint_and_keeps_the_qualified_name(old, new):
    before, after = defined(ATTENTION), defined(ATTENTION.replace(old, new))
    assert fingerprint_code(before).label != fingerprint_code(after).label
    assert qualified_name(before) == qualified_name(after) == "__main__.Scaled"


def test_comments_line_numbers_and_the_modules_name_do_not_count():
    moved = defined("\n\n# A comment.\n" + ATTENTION, module="attentions_of_a_user")
    assert fingerprint_code(moved).label == fingerprint_code(defined(ATTENTION)).label


def test_a_fingerprint_is_the_same_in_a_process_that_orders_sets_otherwise():
    program = ATTENTION + "from mirjax.fingerprint import fingerprint_code\nprint(fingerprint_code(code).label)"
    other = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "1"}, capture_output=True, text=True
    )
    assert other.stdout.strip() == fingerprint_code(defined(ATTENTION)).label, other.stderr


def test_a_partial_has_its_functions_name_and_a_fingerprint_of_its_own_arguments():
    function = defined("def code(logits, scale): return logits * scale")
    first, second = (functools.partial(function, scale=scale) for scale in (1, 2))
    assert qualified_name(first) == qualified_name(function) == "__main__.code"
    assert fingerprint_code(first).name == "code" and fingerprint_code(first).hash != fingerprint_code(second).hash


def test_an_engine_that_code_reads_counts_by_its_weights_and_config_and_not_by_its_requests(tiny):
    def label(llm):
        return fingerprint_code(lambda: llm).label

    with engine(tiny) as llm, engine(tiny, page_size=8) as other:
        before = label(llm)
        llm.submit("a", greedy(2))
        assert label(llm) == before != label(other)


def test_the_digest_of_a_setting_never_changes():
    """Stored sweeps are found by it."""
    value = {"b": [1, 2.5, None, float("inf")], "a": {3, 4}, "c": np.arange(3, dtype=np.int32), "d": {1: b"x"}}
    assert digest(describe(value)) == "859dfb79e31b7cef"


def test_a_setting_with_hidden_state_is_refused_but_code_may_read_one():
    numbers = (number for number in range(3))
    with pytest.raises(mirjax.InvalidArgumentError, match="cannot be stored"):
        describe(numbers)
    assert fingerprint_code(lambda: next(numbers)).label == fingerprint_code(lambda: next(numbers)).label
