"""An encoder's work and its outputs, on the stand-in device, which checks each output that is read. A page is 4."""

from support.machine import Machine
from support.machine_actions import CROSS, IMAGES
from support.machine_device import NAN_TOKEN
from support.machine_views import encoding, endings, hit, lengths, prompt


def seeing(**fields):
    return Machine(**{"others": (IMAGES,), "encoder_pages": 8} | fields)


def encoded(machine):
    return [sum(len(span.encodes) for span in plan.spans) for plan in machine.plans]


def test_the_encoders_rows_count_against_the_budget():
    machine = seeing(max_num_batched_tokens=30)
    machine.complete(prompt(0, 30), 1, encodings=(encoding("a", 2, 8, 12), encoding("b", 12, 8, 12)))
    assert [lengths(plan)[0] for plan in machine.plans] == [12, 18] and encoded(machine) == [1, 1]


def test_an_image_larger_than_any_step_runs_beside_the_decodes_and_no_other_prefill():
    machine = seeing(max_num_batched_tokens=16)
    machine.submit(prompt(0, 1), 9)
    machine.step()
    machine.submit(prompt(1, 14), encodings=(encoding("a", 2, 8, 100),))
    machine.submit(prompt(2, 3))
    assert lengths(machine.step()) == {0: 1, 1: 10}
    assert lengths(machine.step()) == {0: 1, 1: 4, 2: 3}


def test_outputs_serve_the_image_behind_another_prefix_and_are_held_only_until_read():
    machine = seeing(max_num_batched_tokens=8)
    machine.submit(prompt(0, 30), encodings=(encoding("a", 2, 8, 2),))
    held = []
    for _ in range(3):
        machine.step()
        held.append(len(machine.state.cache.pools[-1].ref_counts))
    assert held == [2, 0, 0]
    assert hit(machine.complete(prompt(1, 20), encodings=(encoding("a", 7, 8, 2),))) == (0, None)
    assert sum(encoded(machine)) == 1


def test_the_pool_is_bounded_so_requests_wait_and_old_outputs_go():
    machine = seeing(encoder_pages=3)
    for name in "aba":
        machine.complete(prompt(len(machine.requests), 10), encodings=(encoding(name, 1, 8, 2),))
    assert sum(encoded(machine)) == 3
    machine.plans.clear()
    for name, length in (("c", 8), ("d", 8), ("e", 13)):
        machine.submit(prompt(len(machine.requests), 14), 1, encodings=(encoding(name, 0, length, 2),))
    machine.drain()
    assert encoded(machine) == [1, 1] and endings(machine)[3:] == ["length", "length", "too_large_for_pool"]


def test_a_match_is_exact_to_the_token_before_another_image_and_inside_the_same():
    machine = seeing()
    machine.complete(prompt(0, 20), encodings=(encoding("a", 6, 8, 2),))
    assert hit(machine.complete(prompt(0, 20), encodings=(encoding("b", 6, 8, 2),))) == (6, "device")
    assert hit(machine.complete(prompt(0, 14), encodings=(encoding("a", 6, 8, 2),))) == (13, "device")


def test_what_a_request_with_nan_encoded_is_not_kept():
    machine = seeing(max_num_batched_tokens=12)
    machine.complete([*prompt(0, 14), NAN_TOKEN], encodings=(encoding("a", 0, 8, 2),))
    assert not machine.state.cache.pools[-1].prefixes.addresses


def test_equal_decoder_tokens_are_shared_only_under_one_source():
    machine = Machine(others=(CROSS,), encoder_pages=8)
    found = [hit(machine.complete(prompt(0, 9), encodings=(encoding(name, None, 5, 5),))) for name in "aba"]
    assert found == [(0, None), (0, None), (8, "device")] and sum(encoded(machine)) == 2
