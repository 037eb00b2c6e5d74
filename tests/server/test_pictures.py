"""Which images the server decodes, and in what order. tests/soak/test_image_histories.py has the times."""

import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
from support.images import as_base64, noise, saved

from ggtool.errors import RequestError
from ggtool.formats.images import ImageReader
from ggtool.prompting.images import SentImage
from ggtool.server.pool.pictures import Pictures

READER = ImageReader(32, 8, 4096)
FILES = [SentImage(as_base64(saved(noise(seed)))).take_file() for seed in range(4)]
DAMAGED = SentImage(as_base64(FILES[0].data[:900])).take_file()


@pytest.fixture
def pictures():
    """Its window holds three of the files, and its worker is this thread. `tasks` lists what that was given."""

    def submit(field, work, name, data):
        made.tasks.append((work.__name__, [file.data for file in (*FILES, DAMAGED)].index(data)))
        outcome = Future()
        try:
            if made.is_short_of_memory:
                raise RequestError(field, "too costly")
            outcome.set_result(work(READER, name, data))
        except RequestError as error:
            outcome.set_exception(error)
        return outcome

    made = Pictures(READER, n_positions=27)
    made.worker, made.tasks, made.is_short_of_memory = SimpleNamespace(submit=submit), [], False
    return made


def read(pictures, files, owner=""):
    return asyncio.run(pictures.read(files, owner))


def test_a_file_is_decoded_once_for_each_key_however_often_it_is_sent(pictures):
    first, again = (read(pictures, [FILES[0], DAMAGED, FILES[0]]) for _ in range(2))
    assert first == again and "damaged" in again[1] and pictures.tasks == [("read", 0), ("read", 4)]
    assert again[0].decoded is None and np.array_equal(again[0].pixels(), noise(0))
    assert read(pictures, FILES[:1], "another key")[0].decoded is not None


def test_no_more_than_a_window_of_images_is_decoded(pictures):
    assert [picture.n_rows for picture in read(pictures, FILES)] == [9] * 4
    assert pictures.tasks == [("read", 0), ("read", 1), ("read", 2), ("measure", 3)]


def test_a_prompt_carries_only_so_many_pixels(pictures, monkeypatch):
    monkeypatch.setattr("ggtool.server.pool.pictures.MAX_DECODED_BYTES", 2 * 96 * 96 * 3)
    assert [picture.decoded is not None for picture in read(pictures, FILES[:3])] == [True, True, False]


def test_an_image_that_passes_a_workers_limit_fails_alone_and_is_tried_again(pictures):
    (known,), pictures.is_short_of_memory = read(pictures, FILES[:1]), True
    assert read(pictures, FILES[:2]) == [known, "too costly"]
    pictures.is_short_of_memory = False
    assert read(pictures, FILES[1:2])[0].n_rows == 9


def test_requests_take_turns_and_one_whose_client_has_left_decodes_no_more(pictures):
    async def both():
        long, short = (asyncio.create_task(pictures.read(files, "")) for files in (FILES[:3], FILES[3:]))
        await short
        long.cancel()
        await asyncio.wait([long])

    asyncio.run(both())
    assert pictures.tasks[:2] == [("read", 0), ("read", 3)] and ("read", 2) not in pictures.tasks
