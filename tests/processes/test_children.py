"""Children and workers. Their tasks are functions of the standard library, which a child can import."""

import logging
import operator
import os
import signal
from functools import partial
from multiprocessing.connection import Pipe

import pytest

from ggtool.errors import GgtoolError, RequestError
from ggtool.processes import parent as parents
from ggtool.processes.workers import Workers
from ggtool.prompting import notices


@pytest.fixture(scope="module")
def workers():
    """Each task's first argument is its process's id."""
    yield (workers := Workers(os.getpid, "label: "))
    workers.close("closed")


def test_a_worker_that_dies_fails_only_its_task_and_is_replaced(workers):
    doomed, other = workers.take(), workers.take()
    first, others = (each.submit("a", int).result() for each in (doomed, other))
    with pytest.raises(RequestError, match=r"^a: it takes more than the limit"):
        doomed.submit("a", os.kill, signal.SIGABRT).result()
    assert other.submit("a", int).result() == others
    assert doomed.submit("a", int).result() not in (first, others, os.getpid())
    workers.give_back(doomed), workers.give_back(other)


def test_a_fault_in_a_task_is_logged_by_the_parent_and_hidden_from_the_client(workers, caplog):
    with pytest.raises(GgtoolError, match="the server's log has the details"):
        workers.submit("a", operator.truediv, 0).result()
    (record,) = caplog.records
    assert record.levelno == logging.ERROR and record.getMessage().startswith("label: an internal error\nTraceback")
    assert "ZeroDivisionError" in record.getMessage()


def test_a_notice_is_logged_once_however_many_processes_give_it(caplog):
    workers = Workers(partial(str, "100% %s"))
    with caplog.at_level(logging.INFO, "ggtool"):
        for worker in (workers.take(), workers.take()):
            worker.submit("a", notices.notice).result()
    workers.close("closed")
    assert caplog.messages == ["100% %s"]
    with pytest.raises(GgtoolError, match="closed"):
        workers.submit("a", int).result()


def test_a_child_never_waits_for_a_parent_that_does_not_read(monkeypatch):
    monkeypatch.setattr(parents, "BATCH_SECONDS", 600)
    ours, theirs = Pipe()
    parent, messages = parents.Parent(theirs), [bytes([index]) * (1 << 20) for index in range(20)]
    for message in messages:
        parent.put_nowait(message)
    received = []
    while len(received) < len(messages):
        received += ours.recv()
    assert received == messages


def test_messages_that_can_wait_go_with_the_next_that_cannot(monkeypatch):
    monkeypatch.setattr(parents, "BATCH_SECONDS", 600)
    ours, theirs = Pipe()
    (parent := parents.Parent(theirs)).put_nowait("first", can_wait=True)
    assert ours.recv() == ["first"]
    parent.put_nowait("second", can_wait=True)
    assert not ours.poll(0.05)
    parent.put_nowait("last")
    assert ours.recv() == ["second", "last"]
