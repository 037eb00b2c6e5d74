"""A job's folder: private, carried over from the last release, and mended when a file is damaged."""

import time

import numpy as np
import pytest
from support.platforms import IS_WINDOWS

from ggtool.training.replies import Replies, row_type
from ggtool.training.workspace import entry_for, open_workspace


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.setenv("GGTOOL_CACHE", str(tmp_path))
    with open_workspace(entry_for("job"), "a head", time.monotonic()) as workspace:
        yield workspace


@pytest.mark.parametrize("n_kept", [0, 20, -1])
def test_replies_from_a_cut_file_on_are_dropped(work, n_kept):
    replies = Replies(work.folder, 4)
    for _ in range(3):
        replies.add([np.zeros(1, row_type(4))])
    assert not Replies(work.folder, 4).has_lost_some
    (path := work.folder / "replies-00001.npy").write_bytes(path.read_bytes()[:n_kept])
    replies = Replies(work.folder, 4)
    assert (len(replies), replies.has_lost_some, len(list(work.folder.glob("*.npy")))) == (1, True, 1)


def test_starting_again_resets_the_clock_and_the_fitting(work):
    work.progress.fitting_since = 30
    work.turn_back(60), work.checkpoint_path.touch()
    work.start_again()
    assert work.seconds() < 30 and not (work.progress.fitting_since or work.checkpoint_path.exists())


@pytest.mark.skipif(IS_WINDOWS, reason="Windows has no mode bits")
def test_only_its_owner_can_read_it(work):
    assert work.folder.stat().st_mode & 0o077 == 0


def test_work_that_the_last_release_began_is_carried_on(work):
    work.turn_back(60)
    with open_workspace(entry_for("job with a digest", "job"), "a head", time.monotonic()) as moved:
        assert moved.is_resumed and moved.seconds() >= 60
    assert not entry_for("job with another", "job").folder.exists()
