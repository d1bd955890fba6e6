"""The start-up check survives kernels that hang, kill the device or kill the process. All of them here are mocks."""

import os
import signal
import subprocess
import sys
import threading

import jax
import pytest

from mirjax_kernels import self_check
from mirjax_kernels.self_check import DeviceLostError

CRASHES = """
import os, signal, jax
from mirjax_kernels import self_check
self_check.run("mock", jax.devices("cpu")[0], lambda: os.kill(os.getpid(), signal.SIGKILL))
"""


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def check(outcome=lambda: None, kernel="mock"):
    return self_check.run(kernel, jax.devices("cpu")[0], outcome)


def kill_the_device(monkeypatch):
    def dead(device):
        raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    monkeypatch.setattr(self_check, "_add_one", dead)


def test_a_check_that_returns_or_raises_leaves_no_mark():
    assert check() is None and check(lambda: "it is wrong") == "it is wrong"
    assert "raised ZeroDivisionError" in check(lambda: 1 / 0)
    assert check() is None and not list(self_check.folder().iterdir())


def test_the_next_start_avoids_only_the_kernel_that_killed_its_process_until_the_mark_is_deleted():
    assert subprocess.run([sys.executable, "-c", CRASHES], env=os.environ).returncode == -signal.SIGKILL
    (mark,) = self_check.folder().iterdir()
    assert f"delete {mark}" in check(pytest.fail) and check(kernel="other") is None
    mark.unlink()
    assert check() is None


@pytest.mark.parametrize("late", [False, True])
def test_ctrl_c_during_a_check_leaves_a_mark_only_if_it_had_run_for_long(monkeypatch, late):
    monkeypatch.setattr(self_check, "HUNG_AFTER_S", 0 if late else 600)
    released = threading.Event()

    def interrupted():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait()

    with pytest.raises(KeyboardInterrupt):
        check(interrupted)
    released.set()
    assert (check() is not None) == late


def test_a_check_that_another_start_is_still_running_is_no_crash():
    assert check(check) is None


def test_a_kernel_that_hangs_is_given_up_now_and_at_the_next_start(monkeypatch):
    monkeypatch.setattr(self_check, "CHECK_TIMEOUT_S", 0.05)
    released = threading.Event()
    assert "did not end in 0.05 s" in check(released.wait)
    released.set()
    assert "earlier start" in check(pytest.fail)


@pytest.mark.parametrize("raises", [False, True])
def test_a_dead_context_stops_the_start_and_marks_the_kernel(monkeypatch, raises):
    def kernel():
        kill_the_device(patch)
        assert not raises

    with monkeypatch.context() as patch:
        with pytest.raises(DeviceLostError, match=r"since the check of mock .*restart this process, and it will avoid"):
            check(kernel)
        with pytest.raises(DeviceLostError, match="ILLEGAL_ADDRESS"):
            check(pytest.fail, kernel="innocent")
    assert "earlier start" in check(pytest.fail) and check(kernel="innocent") is None


def test_a_device_that_stops_answering_counts_as_lost(monkeypatch):
    released = threading.Event()

    def kernel():
        monkeypatch.setattr(self_check, "PROBE_TIMEOUT_S", 0.05)
        monkeypatch.setattr(self_check, "_add_one", lambda device: released.wait())

    with pytest.raises(DeviceLostError, match="gave no answer"):
        check(kernel)
    released.set()


def test_another_version_of_the_kernels_gets_a_new_try(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(DeviceLostError):
        check(lambda: kill_the_device(patch))
    monkeypatch.setattr(self_check, "_source_digest", lambda: "mended")
    assert check() is None


def test_with_no_cache_to_write_the_error_names_the_settings(monkeypatch, tmp_path):
    (tmp_path / "mirjax").write_text("not a folder")
    assert check() is None
    with pytest.raises(DeviceLostError, match="moe_backend and recurrent_backend to 'xla'"):
        check(lambda: kill_the_device(monkeypatch))
