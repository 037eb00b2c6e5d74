"""Routes that describe the server and its models, and those that load and unload one. No GET wakes a model."""

from dataclasses import replace

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from ggtool.server.apis.listing import listing, model_entry
from ggtool.server.apis.llama.metrics import metrics_text
from ggtool.server.apis.llama.status import describe_slots, model_props, router_props
from ggtool.server.apis.wire import Json
from ggtool.server.errors import StatusError
from ggtool.server.http.intake import read_body
from ggtool.server.http.responses import JsonResponse, log_refusal
from ggtool.server.http.router import Router
from ggtool.server.pool.model import Model, Preview
from ggtool.server.pool.pool import Lease
from ggtool.server.pool.protocol import Facts


async def health(router: Router, http: Request) -> Response:
    router.check_open()
    return JsonResponse({"status": "ok"})


def _entry(router: Router, model: Model, previews: dict[str, Preview]) -> Json:
    status: Json = {"value": router.pool.state_of(model)}
    if model.failed_with is not None:
        status |= {"failed": True, "exit_code": model.failed_with}
    return model_entry(model.name, model.facts, previews.get(model.name, Preview()), router.started) | {
        "status": status
    }


async def models(router: Router, http: Request) -> Response:
    previews = await router.previews()
    return JsonResponse(listing([_entry(router, model, previews) for model in router.models()]))


async def one_model(router: Router, http: Request) -> Response:
    return JsonResponse(_entry(router, router.find(http.path_params["name"]), await router.previews()))


async def _described(router: Router, http: Request) -> tuple[Model, Facts]:
    """Find a GET's model. As in llama-server, this loads one of a folder that is neither loaded nor asleep."""
    model = router.find(http.query_params.get("model"))
    if not router.only_model and router.pool.state_of(model) in ("unloaded", "loading"):
        router.check_may_load(http)
        with router.pool.lease(model) as lease:
            await lease
    assert model.facts
    return model, model.facts


async def props(router: Router, http: Request) -> Response:
    if router.only_model or http.query_params.get("model"):
        model, facts = await _described(router, http)
        return JsonResponse(model_props(facts) | {"is_sleeping": not model.is_loaded})
    router.check_open()
    return JsonResponse(router_props(router.settings))


async def slots(router: Router, http: Request) -> Response:
    model, facts = await _described(router, http)
    if not router.settings.slots:
        raise StatusError(501, "the server was started with --no-slots")
    status = await model.status()
    if http.query_params.get("fail_on_no_slot", "0") != "0" and status.n_processing == facts.text.n_slots:
        raise StatusError(503, "every slot is busy")
    return await run_in_threadpool(lambda: JsonResponse(describe_slots(facts, status)))  # there may be many biases


async def metrics(router: Router, http: Request) -> Response:
    """Give a model's counters. This loads nothing, or a scraper would evict the model in use."""
    model = router.find(http.query_params.get("model"))
    if not router.settings.metrics:
        raise StatusError(501, "start the server with --metrics")
    status = await model.status()
    status = replace(status, n_waiting=status.n_waiting + len(router.pool.waiting(model)))
    response = Response(metrics_text(status), media_type=CONTENT_TYPE_PLAIN_0_0_4)
    response.raw_headers.append((b"Process-Start-Time-Unix", b"%d" % router.started))  # in llama-server's case
    return response


async def _usage(router: Router, model: Model) -> Json:
    status, state = await model.status(), router.pool.state_of(model)
    facts = model.facts if state != "loading" else None  # an earlier load may have had other settings
    return {
        "model": model.name or (model.facts and model.facts.text.alias),
        "status": state,
        "backend": facts and facts.backend,
        "vram_bytes": facts.vram_bytes if facts and model.is_loaded else 0,
        "ram_bytes": model.resident_bytes(),
        "n_ctx": facts and facts.text.n_positions,
        "total_slots": facts and facts.text.n_slots,
        "busy_slots": status.n_processing,
        "waiting": status.n_waiting + len(router.pool.waiting(model)),
    }


async def running(router: Router, http: Request) -> Response:
    """Give the memory and slots of each model that is loaded, loading or asleep."""
    present = [model for model in router.models() if router.pool.state_of(model) != "unloaded"]
    return JsonResponse({"models": [await _usage(router, model) for model in present]})


async def load(router: Router, http: Request) -> Response:
    """Start to load a model, and answer at once. The listing shows how the load goes."""
    model = await router.named_by(http, await read_body(http))
    if router.pool.state_of(model) in ("loading", "loaded"):
        raise StatusError(400, "model is already running")

    def finish(lease: Lease) -> None:
        if isinstance(error := lease.exception(), Exception):
            log_refusal(http, error)
        router.pool.leave(lease)

    router.pool.enter(model).add_done_callback(finish)
    return JsonResponse({"success": True})


async def unload(router: Router, http: Request) -> Response:
    model = await router.named_by(http, await read_body(http))
    if router.pool.state_of(model) == "unloaded":
        raise StatusError(400, "model is not running")
    await router.pool.unload(model, cuts_replies=http.query_params.get("force") in ("true", "1"))
    return JsonResponse({"success": True})
