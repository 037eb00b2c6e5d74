"""Which request is served next, with processes that load and exit when the test says so."""

import asyncio
import math
import random
from functools import partial

import pytest

from ggtool.engine.request import QueueFullError
from ggtool.recipe.schema import Settings
from ggtool.server.pool import pool as pools
from ggtool.server.pool.model import Model
from ggtool.server.pool.process import AT_REST
from ggtool.server.pool.protocol import Launch


class Process:
    facts = exit_code = None
    status = AT_REST
    is_ready = is_stopping = is_leaving = False
    last_used, idle_seconds = 0, math.inf
    problem = "it broke"

    def __init__(self, label, launch, changed):
        self.changed, self.has_exited = changed, asyncio.Event()

    def stop(self):
        self.is_stopping = self.is_leaving = True

    def advance(self, exit_code=None):
        """Ends a load or a stop, or crashes."""
        self.exit_code = 0 if self.is_stopping else exit_code
        self.is_ready |= self.exit_code is None
        if self.exit_code is not None:
            self.has_exited.set()
        self.changed()


def run(test, monkeypatch, names, **settings):
    monkeypatch.setattr(pools, "ModelProcess", Process)
    models = [Model(name, lambda: Launch(Settings())) for name in names]

    def settle():
        while changing := [m.process for m in models if m.process and (m.process.is_stopping or not m.is_loaded)]:
            changing[0].advance()

    asyncio.run(test(pools.Pool(Settings(models_dir="any", **settings)), settle, *models))


def test_the_least_recently_used_goes_and_an_idle_one_before_a_busy_one(monkeypatch):
    async def test(pool, settle, a, b, c):
        for model in (a, b, a, c):
            with pool.lease(model):
                settle()
        assert [pool.state_of(model) for model in (a, b, c)] == ["loaded", "unloaded", "loaded"]
        with pool.lease(a):
            for model in (c, b):
                with pool.lease(model):
                    settle()
        assert [pool.state_of(model) for model in (a, b, c)] == ["loaded", "loaded", "unloaded"]

    run(test, monkeypatch, "abc", models_max=2)


def test_a_claim_holds_back_later_requests_until_its_client_leaves(monkeypatch):
    async def test(pool, settle, a, b):
        first, claim = pool.enter(a), pool.enter(b)
        settle()
        later = pool.enter(a)
        assert [lease.done() for lease in (first, claim, later)] == [True, False, False]
        with pytest.raises(QueueFullError):
            pool.enter(b)
        pool.leave(claim)
        assert later.result() is first.result() and not a.process.is_stopping

    run(test, monkeypatch, "ab", models_max=1, max_queue=0)


def test_a_model_sleeps_only_when_nothing_has_used_it_for_its_time(monkeypatch):
    async def test(pool, settle, a):
        alarms = []
        monkeypatch.setattr(Process, "idle_seconds", 5)
        monkeypatch.setattr(asyncio.get_running_loop(), "call_later", lambda _, *call: alarms.append(partial(*call)))
        with pool.lease(a):
            settle()
            alarms.pop()()
        with pool.lease(a):
            pass
        overtaken, latest = alarms
        overtaken()
        assert not a.process.is_stopping
        latest()
        settle()
        assert pool.state_of(a) == "sleeping"

    run(test, monkeypatch, "a")


def test_unloading_waits_for_the_reply_and_the_exit(monkeypatch):
    async def test(pool, settle, a):
        with pool.lease(a):
            settle()
            unloading = asyncio.create_task(pool.unload(a))
            await asyncio.sleep(0)
            assert not a.process.is_stopping
        await asyncio.sleep(0)
        assert a.process.is_stopping and not unloading.done()
        settle()
        await unloading
        assert pool.state_of(a) == "unloaded"

    run(test, monkeypatch, "a")


@pytest.mark.parametrize("n_places", [1, 2, 3])
def test_under_random_traffic_no_model_starves_or_is_stopped_in_mid_reply(monkeypatch, n_places):
    async def test(pool, settle, *models):
        rng, leases, n_served = random.Random(n_places), {}, dict.fromkeys(models, 0)
        for step in range(4000):
            running = [model.process for model in models if model.process]
            changing = [process for process in running if process.is_stopping or not process.is_ready]
            assert len(running) <= n_places and sum(not process.is_ready for process in running) <= 1
            served = [lease for lease in leases if lease.done()]
            assert not any(lease.result().is_stopping for lease in served if not lease.exception())
            assert all(step - since < 400 for _, since in leases.values())
            chance = rng.random()
            if chance < 0.4 and len(leases) < 8:
                model = rng.choices(models, weights=(30, 3, 1, 1))[0]  # the first alone would never fall idle
                leases[pool.enter(model)] = model, step
            elif chance < 0.41 and leases:
                pool.leave(lease := rng.choice(list(leases)))
                del leases[lease]
            elif chance < 0.415 and running:
                rng.choice(running).advance(exit_code=1)
            elif chance > 0.7 and changing:
                rng.choice(changing).advance()
            elif chance > 0.7 and served:
                pool.leave(served[0])
                n_served[leases.pop(served[0])[0]] += not served[0].exception()
        assert min(n_served.values()) > 5

    run(test, monkeypatch, "abcd", models_max=n_places)


@pytest.mark.parametrize(("problem", "is_crowded"), [("not a GGUF file", False), ("b does not fit on CUDA0", True)])
def test_a_failed_load_blames_the_other_models_only_for_a_lack_of_memory(problem, is_crowded):
    message = str(pools.LoadError(Model("b", Launch), problem, ["a"]))
    assert message.endswith(problem) and ("beside a (see --models-max)" in message) == is_crowded
