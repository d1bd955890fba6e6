"""A request is prefilled on one engine and decoded on another, within one process. A page is 4 tokens."""

import contextlib
import logging
import socket
import threading
import traceback
import types
from multiprocessing.connection import Connection, deliver_challenge

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import mirjax
from mirjax.disagg import carriers, decode, link, pairs, prefill
from mirjax.runtime import kv_transfer
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, make_checkpoint, make_vision_checkpoint
from support.encoder_checkpoints import assert_same_answer_seq2seq, make_t5_checkpoint
from support.engines import assert_idle, engine, eventually, greedy, random_prompts, tokens_of
from support.image_oracle import assert_same_answer_with_images
from support.images import asking, picture
from support.marks import redundant
from support.oracle import assert_same_answer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cpus"), pytest.mark.xdist_group("handover")]


def on(*ids):
    return Mesh(np.array(jax.devices("cpu"))[list(ids)], ("model",))


@contextlib.contextmanager
def paired(model, prefill=(), *, sockets=False, **fields):
    with engine(model, **fields | dict(prefill)) as prefiller, engine(model, **fields) as decoder:
        decoder.pair(prefiller.listen() if sockets else prefiller)
        yield prefiller, decoder
        eventually(lambda: not prefiller._core.clients)
        assert_idle(prefiller)
        assert_idle(decoder)


def assert_handed_over(prefiller, decoder, completions):
    """The decode side ran no position of any prompt."""
    stats = decoder.stats()
    assert (stats.handovers, stats.failed_handovers) == (len(completions), 0)
    assert stats.computed_tokens == sum(len(each.token_ids) - 1 for each in completions)
    assert prefiller.stats().generated_tokens == len(completions)


@pytest.fixture
def held(monkeypatch):
    """Keeps every pull waiting until it is set."""
    going, pull = threading.Event(), decode.DecodeSide._pull
    monkeypatch.setattr(decode.DecodeSide, "_pull", lambda *arguments: going.wait() and pull(*arguments))
    yield going
    going.set()


@pytest.mark.parametrize("sockets", [False, True])
def test_pages_move_in_parts_between_devices_that_are_split_otherwise(tiny, sockets, monkeypatch):
    monkeypatch.setattr(decode, "_MOST_PARCEL_BYTES", 2**13)
    with paired(tiny, {"mesh": on(2, 3), "max_num_seqs": 1, "num_pages": 20}, sockets=sockets) as (prefiller, decoder):
        completions = decoder.generate(random_prompts(2, 16, 75, 33, 9), greedy(9))
        assert_handed_over(prefiller, decoder, completions)
    assert_same_answer(tiny, completions)


def test_sampling_state_grammars_and_readings_go_with_the_request(tiny, llm):
    params = [
        mirjax.SamplingParams(max_tokens=12, seed=1, repetition_penalty=1.5, frequency_penalty=1, top_logprobs=2),
        mirjax.SamplingParams(max_tokens=12, seed=2, regex="[a-c]{5}", prompt_logprobs=True),
        greedy(1),
    ]
    prompts = random_prompts(9, 40, 7)
    with paired(tiny) as (prefiller, decoder):
        ours, theirs = (each.generate(prompts, params) for each in (decoder, llm))
        assert_handed_over(prefiller, decoder, ours)
    assert tokens_of(ours) == tokens_of(theirs) and [each.text for each in ours] == [each.text for each in theirs]
    assert [list(top) for top in ours[0].top_logprobs] == [list(top) for top in theirs[0].top_logprobs]
    np.testing.assert_allclose(ours[1].prompt_logprobs[1:], theirs[1].prompt_logprobs[1:], atol=1e-4)


@pytest.mark.parametrize("family", ["gpt-oss", redundant("qwen3-next")])
def test_window_pages_and_recurrent_state_move(tmp_path, family):
    name, settings = (WINDOW_FAMILIES | HYBRID_FAMILIES)[family]
    model = make_checkpoint(tmp_path, name, tokenizer=False, **settings)
    with paired(model, max_num_seqs=1) as (prefiller, decoder):
        completions = decoder.generate(random_prompts(3, 45, 16), greedy(12))
        assert_handed_over(prefiller, decoder, completions)
    assert_same_answer(model, completions)


@pytest.mark.redundant
def test_images_and_sources_are_encoded_on_the_prefill_side_alone(tmp_path):
    vision, images = make_vision_checkpoint(tmp_path / "vision", "qwen3.5"), [picture(40, 60, 0)]
    with paired(vision, max_num_seqs=1) as (prefiller, decoder):
        completions = decoder.chat(asking("What?", *images), greedy(5))
        assert (prefiller.stats().encodings, decoder.stats().encodings) == (1, 0)
    assert_same_answer_with_images(vision, completions, [images])
    t5 = make_t5_checkpoint(tmp_path / "t5", tokenizer=False)
    with paired(t5, max_num_seqs=1, max_model_len=64) as (prefiller, decoder):
        completions = decoder.generate(random_prompts(21), greedy(5))
        assert (prefiller.stats().encodings, decoder.stats().encodings) == (1, 0)
    assert_same_answer_seq2seq(t5, completions)


@pytest.mark.redundant
def test_replicas_on_both_sides_and_a_draft_models_pages(tiny):
    with paired(tiny, data_parallel_size=2, max_num_seqs=1, speculation=tiny) as (prefiller, decoder):
        completions = decoder.generate(random_prompts(9, 30, 13, 22), greedy(9))
        assert all(side.stats(n).prompt_tokens for side in (prefiller, decoder) for n in (0, 1))
        assert decoder.stats().handovers == 4 and decoder.stats().accepted_drafts == decoder.stats().drafts > 0
    assert_same_answer(tiny, completions)


def test_pages_that_the_decode_side_has_are_not_pulled(tiny, monkeypatch):
    pulled, insert = [], kv_transfer.insert
    monkeypatch.setattr(kv_transfer, "insert", lambda *own: pulled.append(len(own[2][0])) or insert(*own))
    shared, first, second = random_prompts(40, 8, 6)
    with paired(tiny) as (_, decoder):
        completions = [decoder.generate(shared + rest, greedy())[0] for rest in (first, second, second)]
    assert pulled == [12, 2] and completions[1].cached_tokens == 40
    assert_same_answer(tiny, completions)


@pytest.mark.parametrize("reason", ["cancelled", "timeout"])
def test_a_request_that_ends_in_a_hand_over_leaks_nothing(tiny, held, reason):
    with paired(tiny) as (prefiller, decoder):
        handle = decoder.submit(mirjax.Prompt(token_ids=random_prompts(30)[0], timeout_s=1000), greedy())
        decoder.step()
        eventually(lambda: prefiller.stats().remote)
        assert (decoder.stats().receiving, prefiller.stats().running) == (1, 0)
        assert decoder.stats().pages_in_use >= prefiller.stats().pages_in_use == 8
        if reason == "cancelled":
            handle.cancel()
        else:
            decoder._core.clock.set(decoder._core.clock.now() + 1000)
        assert handle.result().finish_reason == reason and not decoder.stats().pages_cached
        held.set()


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_after_either_lease_runs_out_the_prompt_is_recomputed(tiny, held, side):
    lease = {"peer_timeout_s": 0.2}
    with paired(
        tiny, lease if side == "prefill" else {"peer_timeout_s": 300}, **lease if side == "decode" else {}
    ) as pair:
        _, decoder = pair
        decoder.start()
        handle = decoder.submit(random_prompts(30)[0], greedy())
        eventually(lambda: pair[side == "decode"].stats().failed_handovers)
        held.set()
        assert_same_answer(tiny, [handle.result()])
        assert (decoder.stats().handovers, decoder.stats().failed_handovers) == (0, 1)


@pytest.mark.parametrize("event", ["cancel", "the link ends"])
def test_a_parcel_that_was_offered_is_not_left_behind(tiny, monkeypatch, event):
    seen, going, take = [], threading.Event(), carriers.Direct.take
    monkeypatch.setattr(carriers.Direct, "take", lambda *own: seen.append(own[0]) or (going.wait() and take(*own)))
    with paired(tiny) as (_, decoder):
        handle = decoder.submit(random_prompts(30)[0], greedy())
        decoder.step()
        eventually(lambda: seen)
        assert seen[0]._offered
        if event == "cancel":
            handle.cancel()
            going.set()
        else:
            decoder._pairs._prefillers[0].link.end("it broke")
        eventually(lambda: not seen[0]._offered)
        going.set()
        assert handle.result().finish_reason == ("cancelled" if event == "cancel" else "length")
        assert decoder.stats().handovers == 0


def test_a_prefill_side_that_falls_silent_is_waited_for_once(tiny, monkeypatch):
    monkeypatch.setattr(prefill.PrefillSide, "_handle", lambda self, message: None)
    with paired(tiny, peer_timeout_s=0.1) as (_, decoder):
        completions = decoder.generate(random_prompts(9), greedy())
        eventually(lambda: decoder._pairs._prefillers[0].link.lost)
        assert "said nothing in 0.1 s" in decoder._pairs._prefillers[0].link.lost
    assert_same_answer(tiny, completions)


def test_a_prefill_side_goes_on_with_its_queue_when_it_wakes(tiny, monkeypatch):
    with paired(tiny) as (prefiller, decoder):
        core, run = prefiller._core, prefiller._core.runner.start
        with monkeypatch.context() as patch:
            # The first of the prompt's steps ends only once `sleep` is next in line.
            patch.setattr(core.runner, "start", lambda *own: eventually(lambda: core.locks._line[1:]) or run(*own))
            handle = decoder.submit(random_prompts(60)[0], greedy())
            decoder.step()
            eventually(lambda: prefiller.stats().running)
            prefiller.sleep(in_flight="recompute")
        eventually(lambda: not prefiller._loop.running)
        prefiller.wake()
        eventually(lambda: decoder.stats().handovers)
        assert_same_answer(tiny, [handle.result()])


def test_what_the_prefill_side_refuses_or_drops_is_prefilled_here(tiny, held, caplog):
    with paired(tiny, {"num_pages": 8}) as (prefiller, decoder):
        completions = decoder.generate(random_prompts(60), greedy())
        assert "the prompt needs 15 pages, but the pool has 8" in caplog.text
        handle = decoder.submit(random_prompts(30, seed=2)[0], greedy())
        decoder.step()
        eventually(lambda: prefiller.stats().remote)
        prefiller.close()
        held.set()
        completions += [handle.result(), *decoder.generate(random_prompts(9, 11, seed=1), greedy())]
        assert decoder.stats().handovers == 0
    assert_same_answer(tiny, completions)


@pytest.mark.parametrize("sockets", [False, True])
def test_engines_with_other_weights_or_pages_refuse_to_pair(tiny, llm, tmp_path, sockets):
    other = make_checkpoint(tmp_path, tokenizer=False, seed=1)
    for model, fields, message in (
        (other, {}, "different weights"),
        (tiny, {"page_size": 8}, "page layouts.*8 tokens"),
    ):
        with engine(model, **fields) as prefiller, pytest.raises(mirjax.PeerError, match=message):
            llm.pair(prefiller.listen() if sockets else prefiller)
    assert_same_answer(tiny, llm.generate(random_prompts(9), greedy()))


def test_logits_processors_must_agree_in_their_code_and_the_values_that_it_reads(tiny):
    def scaled(factor):
        return lambda logits, context: logits * factor

    with engine(tiny, logits_processor=scaled(2)) as decoder:
        with (
            engine(tiny, logits_processor=scaled(3)) as prefiller,
            pytest.raises(mirjax.PeerError, match="different logits processors"),
        ):
            decoder.pair(prefiller)
        with engine(tiny, logits_processor=scaled(2)) as prefiller:
            decoder.pair(prefiller)


def dial(address):
    host, port = address.partition("/")[0].split(":")
    return socket.create_connection((host, int(port)), 120)


def read_to_the_end(channel):
    said = b""
    with contextlib.suppress(ConnectionResetError):
        while part := channel.recv(4096):
            said += part
    return said


@contextlib.contextmanager
def impostor(answer):
    """A server without the secret. It gives its address, and all that it heard after `answer` had run."""
    heard = []

    def serve():
        with server.accept()[0] as channel:
            answer(channel)
            heard.append(read_to_the_end(channel))

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield f"127.0.0.1:{server.getsockname()[1]}", heard
        thread.join()


def test_pairing_needs_the_secret_in_the_address_and_no_error_or_log_shows_it(tiny, llm, caplog):
    caplog.set_level(logging.DEBUG, "mirjax")
    errors = []

    def refused(kind, message, call, *arguments):
        with pytest.raises(kind, match=message) as caught:
            call(*arguments)
        errors.extend(traceback.format_exception(caught.value))

    with engine(tiny) as prefiller:
        address, other = prefiller.listen(), prefiller.listen()
        where, _, secret = address.partition("/")
        refused(mirjax.InvalidArgumentError, "whole address", llm.pair, where)
        assert len(secret) == 32
        refused(mirjax.PeerError, "same secret", llm.pair, f"{where}/{other.partition('/')[2]}")
        refused(mirjax.PeerError, "same secret", llm.pair, address[:-1])
        for mangled in (address.encode(), [address], f"tcp://{address}", secret, f"127.0.0.1:99999/{secret}"):
            refused(mirjax.InvalidArgumentError, "whole address", llm.pair, mangled)
        refused(mirjax.InvalidArgumentError, "host", prefiller.listen, address)
        eventually(lambda: caplog.text.count("was refused") == 2)
        assert not llm._pairs._prefillers
    refused(mirjax.PeerError, f"no engine answers at {where} ", llm.pair, address)
    assert secret[:16] not in "".join(errors) + caplog.text


def test_a_listener_tells_a_peer_without_the_secret_nothing(llm):
    with dial(llm.listen()) as channel:
        greeting = b'{"dict":[["version",1]]}\n'
        channel.sendall(len(greeting).to_bytes(4, "big") + greeting)
        said = read_to_the_end(channel)
    assert said and b"fingerprint" not in said and len(said) < 100


def test_an_engine_tells_a_listener_without_the_secret_nothing(llm):
    def accepts_any_answer(channel):
        """It then gives the engine's own answer back."""
        with Connection(channel.dup().detach()) as connection:
            replies = []

            def hear(most):
                replies.append(connection.recv_bytes(most))
                raise EOFError

            with contextlib.suppress(EOFError):
                deliver_challenge(types.SimpleNamespace(send_bytes=connection.send_bytes, recv_bytes=hear), b"any")
            connection.send_bytes(b"#WELCOME#")
            connection.recv_bytes()
            connection.send_bytes(replies[0])

    with impostor(accepts_any_answer) as (where, heard), pytest.raises(mirjax.PeerError, match="same secret"):
        llm.pair(f"{where}/{'a' * 32}")
    assert heard[0].endswith(b"#FAILURE#") and b"fingerprint" not in heard[0]


def test_neither_side_waits_for_ever_for_half_a_proof(llm, monkeypatch):
    monkeypatch.setattr(link, "_PROOF_S", 0.05)
    half = (20).to_bytes(4, "big") + b"#"
    with dial(llm.listen()) as channel:
        channel.sendall(half)
        assert read_to_the_end(channel)
    with (
        impostor(lambda channel: channel.sendall(half)) as (where, heard),
        pytest.raises(mirjax.PeerError, match="no proof"),
    ):
        llm.pair(f"{where}/{'a' * 32}")
    assert heard == [b""]


def test_silent_connections_keep_no_engine_out_and_the_oldest_are_dropped(tiny, llm, monkeypatch):
    monkeypatch.setattr(link, "_PROOF_S", 1000)
    monkeypatch.setattr(pairs, "_MOST_UNAUTHENTICATED", 3)
    with engine(tiny) as prefiller, contextlib.ExitStack() as stack:
        address = prefiller.listen()
        silent = [stack.enter_context(dial(address)) for _ in range(5)]
        llm.pair(address)
        for channel in silent[:3]:
            read_to_the_end(channel)
        llm.generate(random_prompts(9), greedy())
        assert llm.stats().handovers == 1


def test_a_listener_is_on_loopback_and_outlives_a_client_that_is_no_engine(tiny, llm):
    with engine(tiny) as prefiller:
        address = prefiller.listen()
        assert address.startswith("127.0.0.1:")
        with dial(address) as client:
            client.sendall(b"GET / HTTP/1.1\r\n\r\n")
            read_to_the_end(client)
        llm.pair(address + "\n")
        llm.generate(random_prompts(9), greedy())
        assert llm.stats().handovers == 1
    with pytest.raises(mirjax.PeerError, match="no engine answers"):
        llm.pair(address)
    for wrong in (llm, "localhost", 8000):
        with pytest.raises(mirjax.InvalidArgumentError, match="pair"):
            llm.pair(wrong)
