"""Checks the models and the remote engines."""

import shlex
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version

from agent.inference.schemas import IMAGE_TASKS, EngineEntry, EngineState
from common.text import format_size
from gatepost.errors import CommandError
from gatepost.instance import find_server
from gatepost.ops.doctor.installation import CheckResult
from gatepost.planning.model_choice import ModelChoice
from gatepost.planning.plan import is_slow, read_plan_inputs, select_models, select_offline
from gatepost.remotes import engine_registry, needs_local_model
from gatepost.rpc.client import SocketClient
from gatepost.rpc.messages import ModelInUseRequest
from gatepost.settings import Settings
from vlm_engine import DoesNotFit, ModelError, NoDiskSpace, hub, selftest
from vlm_engine.config import ModelCandidate
from vlm_engine.hub.files import list_shards
from vlm_engine.hub.models import find_damaged_builds, is_folder_name
from vlm_engine.moe.reader import why_no_direct_reads
from vlm_engine.planning.catalog import full_name

USE_AUTO = "Run gatepost models use auto, and unset GATEPOST_MODEL if it is set."


def check_embedder(_: Settings) -> Iterator[CheckResult]:
    from vlm_engine.graphs.siglip import MODEL

    yield _check_on_disk("embeddings", MODEL)


def check_vlm(settings: Settings) -> Iterator[CheckResult]:
    """Checks the main model and any fallback that replaces it, or the workers if there are any."""
    if settings.broker_url:
        yield _check_workers(settings.broker_url.get_secret_value())
        return
    if not needs_local_model(settings):
        yield CheckResult("VLM", "ok", "not needed: every task goes to another engine, with no fallback")
        return
    if settings.draft_model and (damaged := _check_damage("drafter", settings.draft_model)):
        yield damaged
    wanted = settings.model
    if wanted and not hub.is_cached(full_name(wanted)):  # Its size is known only to the hub.
        yield _check_on_disk("VLM", full_name(wanted))
        yield from _check_model_in_use(settings, full_name(wanted))
        return
    inputs = read_plan_inputs(settings)
    try:
        candidates = select_offline(settings, inputs).candidates
    except (DoesNotFit, NoDiskSpace) as error:
        yield CheckResult("VLM", "fault", str(error), "Run gatepost plan. Recording goes on without it.")
        return
    for candidate in candidates:
        if failure := selftest.last_error(candidate.model):
            remedy = f"Run: gatepost models use {shlex.quote(candidate.model)}"
            yield _check_damage("VLM", candidate.model) or CheckResult("VLM", "note", failure, remedy)
            continue
        yield (found := _check_on_disk("VLM", candidate.model))
        if found.status != "fault" and is_slow(inputs, candidate.model):
            remedy = "See gatepost models list for one that the CPU kernels run."
            yield CheckResult("VLM", "note", f"{candidate.model} is on the slow path", remedy)
        yield from _check_streaming("VLM", candidate)
        yield from _check_model_in_use(settings, candidate.model)
        return
    yield CheckResult(
        "VLM", "note", "no other model fits", "Fix the cause. Events get plain descriptions meanwhile."
    )


def check_large_vlm(settings: Settings) -> Iterator[CheckResult]:
    if not (wanted := settings.large_model) or not needs_local_model(settings):
        return
    name, model = "large VLM", full_name(wanted)
    remedy = "The main model answers meanwhile. To stop using it, run: gatepost models use none --large"
    if not hub.is_cached(model):
        yield _check_damage(name, model) or CheckResult(
            name, "note", f"{model} is not on this machine", remedy
        )
        return
    try:
        choice = ModelChoice(model=settings.model, kv=settings.kv)
        candidate = select_models(read_plan_inputs(settings), choice, model).large
    except ModelError as error:
        yield CheckResult(name, "note", str(error), remedy)
        return
    assert candidate
    if failure := selftest.last_error(model):
        yield _check_damage(name, model) or CheckResult(name, "note", failure, remedy)
    else:
        yield _check_on_disk(name, model)
    yield from _check_streaming(name, candidate)


def _check_streaming(name: str, candidate: ModelCandidate) -> Iterator[CheckResult]:
    """Checks that a streamed model's experts can be read without the page cache."""
    folder = hub.find(candidate.model)
    if not (folder and (size := candidate.options.expert_cache_bytes)):
        return
    files = list_shards(folder)[:1]
    if candidate.options.weight_bits:  # Its experts may be read from a quantized copy.
        files += sorted(hub.cache_folder().rglob("experts.bin"))[:1]
    if why := next(filter(None, map(why_no_direct_reads, files)), None):
        remedy = "Keep models on a local disk, or the page cache will use memory beyond the plan."
        yield CheckResult(name, "note", f"its experts are streamed, but {why}", remedy)
    else:
        yield CheckResult(name, "ok", f"its experts are streamed, with {format_size(size)} of them cached")


def _check_model_in_use(settings: Settings, planned: str) -> Iterator[CheckResult]:
    """Reports if the running server uses another model than the planned one."""
    socket = find_server(settings.data)
    in_use = socket and SocketClient(socket).call(ModelInUseRequest()).model
    if in_use and in_use != planned:
        yield CheckResult(
            "VLM", "note", f"serve is using {in_use} instead", "Its log says why. Restart it to retry."
        )


def check_detector(settings: Settings) -> Iterator[CheckResult]:
    from camera.detection import DetectorError, OnnxDetector
    from vlm_engine.graphs.detr import MODEL

    if settings.detector is None:
        yield _check_on_disk("detector", MODEL)
        return
    try:
        OnnxDetector(settings.detector)
    except DetectorError as error:
        raise CommandError(str(error)) from error
    yield CheckResult("detector", "ok", f"your own: {settings.detector}")


def _check_damage(name: str, model: str) -> CheckResult | None:
    """Reads every byte of a model and its builds, since a failing disk changes no file's size or time."""
    is_here = hub.is_cached(model)
    if error := hub.find_damage(model, is_thorough=is_here):
        return CheckResult(name, "fault", f"{model} is damaged: {error}", hub.repair_advice(model))
    if is_here and (errors := find_damaged_builds(model)):
        detail = f"what was built from {model} is damaged: {'; '.join(errors.values())}"
        remedy = f"Run: gatepost models pull {shlex.quote(model)}, and restart serve if it is running."
        return CheckResult(name, "note", detail, remedy)
    return None


def _check_on_disk(name: str, model: str) -> CheckResult:
    if damaged := _check_damage(name, model):
        return damaged
    if hub.is_cached(model):
        return CheckResult(name, "ok", f"{model} (on this machine)")
    if is_folder_name(model):
        return CheckResult(name, "fault", f"{model} does not contain a model", USE_AUTO)
    return CheckResult(
        name, "note", f"{model} (not downloaded)", "It needs an internet connection at its first use."
    )


def _check_workers(url: str) -> CheckResult:
    from gatepost.cluster.client import WorkerRegistry

    with closing(WorkerRegistry(url)) as registry:
        snapshot = registry.latest()
    if snapshot.error:
        return CheckResult(
            "workers", "fault", snapshot.error, "Start the broker, and gatepost worker on some machine."
        )
    listed = ", ".join(f"{each.name} ({each.model})" for each in snapshot.workers.values())
    if {each.version for each in snapshot.workers.values()} != {version("gatepost")}:
        return CheckResult(
            "workers", "note", f"{listed}; some run another version", "Upgrade them all together."
        )
    return CheckResult("workers", "ok", listed)


def check_remote_engines(settings: Settings) -> Iterator[CheckResult]:
    """Checks the remote engines from their stored state. It sends them nothing."""
    registry = engine_registry(settings)
    for name, entry in registry.config().engines.items():
        engine = registry.get(name)
        sent = "pictures and text leave" if engine.may_see_pictures else "only text leaves"
        detail = f"{engine.model} at {engine.url}, for {', '.join(engine.tasks) or 'no task'}"
        leaves_machine = engine.tasks and not engine.on_this_machine
        yield CheckResult(
            f"engine {name}", "ok", f"{detail}; {sent} this machine" if leaves_machine else detail
        )
        for problem, remedy in (*_configuration_problems(engine, entry), *_usage_problems(engine)):
            yield CheckResult(f"engine {name}", "note", problem, remedy)


def _configuration_problems(engine: EngineState, entry: EngineEntry) -> Iterator[tuple[str, str]]:
    try:
        entry.endpoint()
    except ModelError as error:
        yield str(error), "Set that variable wherever gatepost runs."
    if not engine.may_see_pictures and (
        image_tasks := [task for task in engine.tasks if task in IMAGE_TASKS]
    ):
        remedy = (
            f"Add it again with --send-pictures, or run: gatepost engine use local {' '.join(image_tasks)}"
        )
        yield f"it may not see pictures, so it cannot {' or '.join(image_tasks)}", remedy
    if engine.url.lower().startswith("http:") and not engine.on_this_machine:
        yield "what is sent to it is not encrypted", "Use an https address, unless you trust that network."


def _usage_problems(engine: EngineState) -> Iterator[tuple[str, str]]:
    test = f"gatepost engine test {engine.name}"
    if engine.daily_cap and engine.requests_today >= engine.daily_cap:
        remedy = "The count resets at midnight. To raise the cap, add the engine again with --daily-cap."
        yield f"it has reached today's cap of {engine.daily_cap:,} requests", remedy
    for quirk in engine.quirks:
        yield quirk, f"Gatepost works around that. If its server has changed, run: {test}"
