"""Examines the models: which are here and sound, which fit, and which have failed."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version

from gatepost.control.address import find_listener
from gatepost.doctor.check import Check
from gatepost.errors import CommandError
from gatepost.remotes import needs_local_model
from gatepost.requests.models import ModelChoice, ModelInUseRequest
from gatepost.settings import Settings
from gatepost.sizing.candidates import Lineup, is_slow, size_up
from gatepost.sizing.plan import Site, owners_large_model, owners_model, read_site
from vlm_engine import DoesNotFit, ModelError, NoDiskSpace, hub
from vlm_engine.experts.disk import refusal
from vlm_engine.hub.fetching import is_folder_name
from vlm_engine.hub.holdings import damaged_builds
from vlm_engine.hub.tensors import shards_of
from vlm_engine.options import Candidate
from vlm_engine.planning import catalogue
from vlm_engine.planning.lookup import full_name
from vlm_engine.upkeep import selftest

log = logging.getLogger(__name__)


def embeddings(_: Settings) -> Iterator[Check]:
    from vlm_engine.embeddings import Embedder

    yield _on_disk("embeddings", Embedder().model)


def vlm(settings: Settings) -> Iterator[Check]:
    if settings.broker_url:
        yield _workers(settings.broker_url.get_secret_value())
        return
    if not needs_local_model(settings):
        yield Check("VLM", "ok", "not needed: every task goes to another engine, with no fallback")
        return
    if settings.draft_model and (damaged := _damaged("drafter", settings.draft_model)):
        yield damaged
    wanted = owners_model(settings)
    if wanted and not hub.is_cached(full_name(wanted)):  # Its size is known only to the hub.
        yield _on_disk("VLM", full_name(wanted))
        yield from _stand_in(settings, full_name(wanted))
        return
    site = read_site(settings)
    try:
        candidates = _planned(settings, site).usual
    except (DoesNotFit, NoDiskSpace) as error:
        yield Check("VLM", "fault", str(error), "Run gatepost plan. Recording goes on without it.")
        return
    for candidate in candidates:
        if fault := selftest.last_fault(candidate.model):
            remedy = f"Run: gatepost models use {shlex.quote(candidate.model)}"
            yield _damaged("VLM", candidate.model) or Check("VLM", "note", fault, remedy)
            continue
        yield (found := _on_disk("VLM", candidate.model))
        if found.status != "fault" and is_slow(site, candidate.model):
            remedy = "See gatepost models list for one that the CPU kernels run."
            yield Check("VLM", "note", f"{candidate.model} is on the slow path", remedy)
        yield from _streaming("VLM", candidate)
        yield from _stand_in(settings, candidate.model)
        return
    yield Check(
        "VLM", "note", "no other model fits", "Mend the cause. Events get plain descriptions meanwhile."
    )


def large_vlm(settings: Settings) -> Iterator[Check]:
    if not (wanted := owners_large_model(settings)) or not needs_local_model(settings):
        return
    name, model = "large VLM", full_name(wanted)
    remedy = "The usual model answers meanwhile. To do without: gatepost models use none --large"
    if not hub.is_cached(model):
        yield _damaged(name, model) or Check(name, "note", f"{model} is not on this machine", remedy)
        return
    try:
        candidate = size_up(read_site(settings), _choice(settings), model).large
    except ModelError as error:
        yield Check(name, "note", str(error), remedy)
        return
    assert candidate
    if fault := selftest.last_fault(model):
        yield _damaged(name, model) or Check(name, "note", fault, remedy)
    else:
        yield _on_disk(name, model)
    yield from _streaming(name, candidate)


def _choice(settings: Settings) -> ModelChoice:
    return ModelChoice(model=owners_model(settings), kv=settings.kv)


def _planned(settings: Settings, site: Site) -> Lineup:
    large = owners_large_model(settings)
    try:
        if large and (catalogue.find(large) or hub.is_cached(large)):
            return size_up(site, _choice(settings), large)
    except ModelError as error:
        log.debug("The large model's own check reports this: %s", error)
    return size_up(site, _choice(settings))


def _streaming(name: str, candidate: Candidate) -> Iterator[Check]:
    folder = hub.find(candidate.model)
    if not (folder and (size := candidate.options.expert_cache_bytes)):
        return
    files = shards_of(folder)[:1]
    if candidate.options.weight_bits:  # Its experts may be read from a quantized copy.
        files += sorted(hub.cache_folder().rglob("experts.bin"))[:1]
    if why := next(filter(None, map(refusal, files)), None):
        remedy = "Keep models on a local disk, or the page cache will take memory that no plan counts."
        yield Check(name, "note", f"its experts are streamed, but {why}", remedy)
    else:
        yield Check(name, "ok", f"its experts are streamed, with {size / 10**6:,.0f} MB of them cached")


def _stand_in(settings: Settings, planned: str) -> Iterator[Check]:
    from gatepost.control.client import RemoteService

    socket = find_listener(settings.data)
    in_use = socket and RemoteService(socket).call(ModelInUseRequest()).model
    if in_use and in_use != planned:
        yield Check(
            "VLM", "note", f"serve is using {in_use} instead", "Its log says why. Restart it to retry."
        )


def detector(settings: Settings) -> Iterator[Check]:
    from camera.detection import DetectorError, OnnxDetector
    from vlm_engine.graphs.detr import MODEL

    if settings.detector is None:
        yield _on_disk("detector", MODEL)
        return
    try:
        OnnxDetector(settings.detector)
    except DetectorError as error:
        raise CommandError(str(error)) from error
    yield Check("detector", "ok", f"your own: {settings.detector}")


def _damaged(name: str, model: str) -> Check | None:
    """It reads every byte, since a failing disk changes neither a file's size nor its time."""
    is_here = hub.is_cached(model)
    if fault := hub.find_damage(model, is_thorough=is_here):
        return Check(name, "fault", f"{model} is damaged: {fault}", hub.remedy(model))
    if is_here and (faults := damaged_builds(model)):
        detail = f"what was built from {model} is damaged: {'; '.join(faults.values())}"
        remedy = f"Run: gatepost models pull {shlex.quote(model)}, and restart serve if it is running."
        return Check(name, "note", detail, remedy)
    return None


def _on_disk(name: str, model: str) -> Check:
    if damaged := _damaged(name, model):
        return damaged
    if hub.is_cached(model):
        return Check(name, "ok", f"{model} (on this machine)")
    if is_folder_name(model):
        return Check(
            name, "fault", f"{model} holds no model", "Unset GATEPOST_MODEL, or run: gatepost models use auto"
        )
    return Check(name, "note", f"{model} (not downloaded)", "Be online the first time that it is used.")


def _workers(url: str) -> Check:
    from gatepost.cluster.roll import Roll

    with closing(Roll(url)) as roll:
        look = roll.latest()
    if look.fault:
        return Check("workers", "fault", look.fault, "Start the broker, and gatepost worker on some machine.")
    listed = ", ".join(f"{each.name} ({each.model})" for each in look.workers.values())
    if {each.version for each in look.workers.values()} != {version("gatepost")}:
        return Check("workers", "note", f"{listed}; some run another version", "Upgrade them all together.")
    return Check("workers", "ok", listed)
