"""Workers beside libraries' threads, and workers that die or hang. No model is involved."""

import faulthandler
import fcntl
import gc
import io
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import psutil
import pyarrow.csv
import pytest
import tokenizers
import torch

from nemo_mm.data import open_media
from nemo_mm.errors import DataError
from nemo_mm.utils.workers import Prefetcher, reading
from tests.support.commands import is_gone, wait_for
from tests.support.ranks import run_alone
from tests.support.samples import write_audio


def _collect_in_a_fork_after_decoding_sound():
    gc.disable()  # so the decoder's garbage is still there
    open_media(".").audio("sound.wav")
    if not (child := os.fork()):
        signal.alarm(30)
        gc.collect()
        os._exit(0)
    return os.waitpid(child, 0)[1]


def test_a_fork_after_decoding_sound_can_collect_garbage():
    write_audio("sound.wav", np.zeros((8000, 2)), 8000)
    assert run_alone(_collect_in_a_fork_after_decoding_sound) == 0


def _filter_graph():
    graph = av.filter.Graph()
    graph.threads = 2
    graph.link_nodes(graph.add("anullsrc"), graph.add("abuffersink")).configure()
    return graph


def _use_thread_pools(_=None):
    frame = av.VideoFrame.from_ndarray(np.zeros((480, 640, 3), np.uint8), "rgb24")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    return (
        frame.reformat(format="yuv420p").to_image().size,
        int(torch.ones(1 << 20).add(1).sum()),
        len(tokenizer.encode_batch(["a"] * 100)),
        len(pyarrow.csv.read_csv(io.BytesIO(b"a,b\n" * 100))),
    )


def _work_after_a_script_has_used_libraries():
    gc.disable()
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    torch.set_num_threads(2)
    _filter_graph()
    cache, expected = [_filter_graph()], _use_thread_pools()

    def hook(_):
        cache.clear()
        gc.collect()
        return _use_thread_pools()

    with ThreadPoolExecutor(1) as other:
        other.submit(_use_thread_pools).result()
        with Prefetcher(hook, range(3), 2, gives_up=lambda seconds: seconds > 30) as results:
            return list(results) == [expected] * 3 and _use_thread_pools() == expected


def test_no_worker_waits_for_the_threads_of_a_scripts_libraries():
    assert run_alone(_work_after_a_script_has_used_libraries)


def test_workers_keep_open_files_but_neither_sockets_nor_locks():
    Path("table").write_text("abc")
    server = socket.create_server(("127.0.0.1", 0))
    address, table = server.getsockname(), Path("table").open("rb")  # noqa: SIM115
    fcntl.flock(table, fcntl.LOCK_EX)
    with Prefetcher(lambda at: os.pread(table.fileno(), 1, at), range(3), 1) as letters:
        assert list(letters) == [b"a", b"b", b"c"]
        server.close()
        table.close()
        with socket.create_server(address), Path("table").open() as again:
            fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _die_while_writing(_):
    """The worker's next large write is the result. It is killed once half of that is out."""

    def write_half(connection, data):
        connection.send(data if len(data) < 100 else data[: len(data) // 2])
        if len(data) >= 100:
            os.kill(os.getpid(), signal.SIGKILL)

    socket.socket.sendall = write_half
    return bytes(10_000)


def _crash(_):
    faulthandler.disable()
    with reading("harmful.mp4"):
        os.kill(os.getpid(), signal.SIGSEGV)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (_die_while_writing, "by SIGKILL. That is most often for lack of memory"),
        (_crash, "by SIGSEGV while reading harmful.mp4"),
        (os._exit, "by a call to exit, with the status 7"),
    ],
)
def test_a_worker_that_dies_at_work_is_reported(function, words):
    with Prefetcher(function, [7], 2) as results, pytest.raises(DataError) as raised:
        next(results)
    assert f"A data worker was killed {words}" in str(raised.value)


def test_an_idle_workers_death_is_reported_though_nobody_asks_for_a_result(caplog, monkeypatch):
    monkeypatch.setattr("nemo_mm.utils.workers._UNNOTICED_SECONDS", 0)
    monkeypatch.setattr("nemo_mm.utils.workers.log.handlers", [caplog.handler])
    with Prefetcher(lambda _: os.getpid(), range(2), 1) as results:
        os.kill(next(results), signal.SIGKILL)
        wait_for(lambda: "A data worker was killed by SIGKILL" in caplog.text, seconds=30)
        with pytest.raises(DataError, match="A data worker was killed"):
            next(results)


def test_a_hung_worker_is_named_and_does_not_block_closing():
    def hang(_):
        with reading("stalled.mp4"):
            Path("hangs").touch()
            time.sleep(999)

    before = threading.enumerate(), psutil.Process().children(), psutil.Process().num_fds()
    with Prefetcher(hang, range(9), 1, gives_up=lambda seconds: seconds > 0) as results:
        wait_for(Path("hangs").exists)
        with pytest.raises(DataError, match=r"got stuck while reading stalled\.mp4"):
            next(results)
    assert (threading.enumerate(), psutil.Process().children()) == before[:2]
    assert psutil.Process().num_fds() <= before[2]


class _NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


def test_a_workers_exception_arrives_in_its_place_even_if_it_cannot_be_pickled():
    def fail(number):
        if number == 2:
            raise _NeedsTwo("no ", "luck")
        return 1 // number

    with Prefetcher(fail, [1, 0, 2], 2) as results:
        assert next(results) == 1
        with pytest.raises(ZeroDivisionError, match="in fail"):
            next(results)
        with pytest.raises(RuntimeError, match="no luck"):
            next(results)


_SCRIPT = """
import ctypes, os, sys
from nemo_mm.utils.workers import Prefetcher

def hang(_):
    print(os.getpid(), flush=True)
    ctypes.PyDLL(None).sleep(999)  # with the interpreter's lock held

unclosed = Prefetcher(hang, [0], 1)
sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a parent's end")
@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "exits"])
def test_a_hung_worker_ends_with_its_parent(is_killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _SCRIPT], **pipes) as script:
        worker = int(script.stdout.readline())
        script.kill() if is_killed else script.stdin.close()
        script.wait(30)
    wait_for(lambda: is_gone(worker), seconds=30)
