"""Children and workers. Their tasks are functions of the standard library, which a child can import."""

import logging
import operator
import os
import signal
import sys
import threading
import tracemalloc
from functools import partial
from multiprocessing.connection import Pipe

import numpy as np
import pytest
from support.platforms import KILLED
from support.processes import wait_until

from ggtool.errors import GgtoolError, RequestError
from ggtool.processes import parent as parents
from ggtool.processes.channel import Channel
from ggtool.processes.workers import Workers
from ggtool.prompting import notices


@pytest.fixture
def new_workers():
    made = []
    yield lambda *arguments: made.append(Workers(*arguments)) or made[-1]
    for workers in made:
        workers.close(GgtoolError("closed"))


def test_a_worker_that_dies_fails_only_its_task_and_is_replaced(new_workers):
    doomed, other = new_workers(os.getpid), new_workers(os.getpid)  # so each task is given its process's id
    first, others = (each.submit("a", int).result() for each in (doomed, other))
    with pytest.raises(RequestError, match=r"^a: it takes more than the limit"):
        doomed.submit("a", os._exit).result()
    assert other.submit("a", int).result() == others
    assert doomed.submit("a", int).result() not in (first, others, os.getpid())


@pytest.mark.skipif(sys.platform == "win32", reason="there a kill has no exit code of its own")
def test_a_task_is_not_blamed_for_workers_that_are_killed(new_workers):
    with pytest.raises(GgtoolError, match="killed twice") as raised:
        new_workers(os.getpid).submit("a", os.kill, signal.SIGKILL).result()
    assert not isinstance(raised.value, RequestError)


def test_a_tasks_limits_grow_with_its_input(new_workers, monkeypatch):
    monkeypatch.setattr("ggtool.processes.workers.MAX_SECONDS", 0)
    monkeypatch.setattr("ggtool.processes.workers._WATCH_SECONDS", 0.005)
    workers = new_workers(partial(range, 1 << 23))
    assert workers.submit("a", max, n_bytes=1 << 30).result() == (1 << 23) - 1
    with pytest.raises(RequestError, match="the limit of 0 s of processor time"):
        workers.submit("a", max).result()


def test_a_large_message_is_never_copied_whole():
    ours, theirs = map(Channel, Pipe())
    message = [bytes([index]) * (30_000 * index) for index in range(30)], np.arange(99_000).reshape(3, -1), "é" * 70_000
    tracemalloc.start()
    threading.Thread(target=lambda: [theirs.send(each) for each in (message, "next")]).start()
    received, (n_kept, peak) = ours.recv(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert received[::2] == message[::2] and np.array_equal(received[1], message[1]) and ours.recv() == "next"
    assert peak < 1.5 * n_kept


def test_a_long_task_ends_when_it_is_cancelled_or_its_workers_close(new_workers, monkeypatch):
    monkeypatch.setattr("ggtool.processes.workers.MAX_SECONDS", 1000)
    workers = new_workers(partial(range, 1 << 60))

    def start_endless_task():
        assert workers.submit("a", len).result() == 1 << 60
        (child,), outcome = workers._idle, workers.submit("a", sum)
        wait_until(lambda: not workers._idle)
        return child.process, outcome

    process, outcome = start_endless_task()
    assert outcome.cancel() and process.wait(120) == KILLED
    process, outcome = start_endless_task()
    workers.close(GgtoolError("closed"))
    assert str(outcome.exception(120)) == str(workers.submit("a", len).exception(120)) == "closed"
    assert process.poll() == KILLED


def test_a_fault_in_a_task_is_logged_by_the_parent_and_hidden_from_the_client(new_workers, caplog):
    with pytest.raises(GgtoolError, match="the server's log has the details"):
        new_workers(int, 1, "label: ").submit("a", operator.truediv, 0).result()
    (record,) = caplog.records
    assert record.levelno == logging.ERROR and record.getMessage().startswith("label: an internal error\nTraceback")
    assert "ZeroDivisionError" in record.getMessage()


def test_a_notice_is_logged_once_however_many_processes_give_it(new_workers, caplog):
    with caplog.at_level(logging.INFO, "ggtool"):
        for _ in range(2):
            new_workers(partial(str, "100% %s")).submit("a", notices.notice).result()
    assert caplog.messages == ["100% %s"]


def test_a_child_never_waits_for_a_parent_that_does_not_read():
    ours, theirs = map(Channel, Pipe())
    parent, messages = parents.Parent(theirs), [bytes([index]) * (1 << 20) for index in range(20)]
    for message in messages:
        parent.put_nowait(message)
    received = []
    while len(received) < len(messages):
        received += ours.recv()
    assert received == messages
