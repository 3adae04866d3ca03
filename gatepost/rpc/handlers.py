"""One handler for each request in `messages.py`. `serve` and a command on its own both run these."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC
from functools import singledispatch
from typing import Any

from agent.alerts.schemas import RuleProposal, RuleTestResult, SavedRule, ScheduleRun
from agent.ask.schemas import Answer
from agent.auth.schemas import IssuedToken, User
from agent.browsing.schemas import Deletion
from agent.health.report import HealthReport
from agent.notifications.schemas import Destination, Preferences
from agent.query.options import with_options
from agent.retention.schemas import WaitingDeletion
from agent.schemas import (
    Event,
    ImportResult,
    LookResult,
    Matches,
    Progress,
    ReindexResult,
)
from agent.validation import validate_span
from gatepost.app import App
from gatepost.engine import ChooseResult, GenerateResult, LocalEngine
from gatepost.errors import FAILED, CommandError
from gatepost.rpc import messages
from gatepost.rpc.messages import OnProgress, RpcRequest

log = logging.getLogger(__name__)


@singledispatch
def handle(request: RpcRequest[Any], app: App, on_progress: OnProgress) -> object:
    """Runs the request's handler, and returns its result."""
    raise TypeError(f"{type(request).__name__} has no handler")


def request_types() -> dict[str, type[RpcRequest[Any]]]:
    """Returns every request that has a handler, by name."""
    return {kind.__name__: kind for kind in handle.registry if issubclass(kind, RpcRequest)}


@handle.register
def _add_user(request: messages.AddUserRequest, app: App, _: OnProgress) -> User:
    return app.agent.users.add(request.name, request.password, request.role)


@handle.register
def _reset_password(request: messages.ResetPasswordRequest, app: App, _: OnProgress) -> User:
    user = app.agent.users.named(request.name)
    app.agent.users.set_password(user.id, request.password)
    return user


@handle.register
def _remove_user(request: messages.RemoveUserRequest, app: App, _: OnProgress) -> User:
    user = app.agent.users.named(request.name)
    app.agent.users.remove(user.id)
    return user


@handle.register
def _create_token(request: messages.CreateTokenRequest, app: App, _: OnProgress) -> IssuedToken:
    return app.agent.tokens.create_api_token(request.name, request.role)


@handle.register
def _revoke_token(request: messages.RevokeTokenRequest, app: App, _: OnProgress) -> messages.EmptyResult:
    app.agent.tokens.revoke("token", request.token_id)
    return messages.EmptyResult()


@handle.register
def _propose_rule(request: messages.ProposeRuleRequest, app: App, _: OnProgress) -> RuleProposal:
    return app.agent.rules.propose(request.text, now=request.now)


@handle.register
def _save_rule(request: messages.SaveRuleRequest, app: App, _: OnProgress) -> SavedRule:
    if request.replacing is None:
        return app.agent.rules.add(request.form, request.text)
    return app.agent.rules.replace(*request.replacing, request.form, request.text, before=request.before)


@handle.register
def _resolve_reading(request: messages.ResolveReadingRequest, app: App, _: OnProgress) -> SavedRule:
    return app.agent.rules.resolve_reading(request.kind, request.key, request.use_new)


@handle.register
def _try_rule(request: messages.TryRuleRequest, app: App, _: OnProgress) -> RuleTestResult:
    return app.agent.rules.test(request.rule, request.days, now=request.now)


@handle.register
def _change_rule(request: messages.ChangeRuleRequest, app: App, _: OnProgress) -> messages.RulesResult:
    if request.enabled is None:
        app.agent.rules.remove(request.rule_id)
    else:
        app.agent.rules.enable(request.rule_id, request.enabled)
    return messages.RulesResult(rules=app.agent.rules.all())


@handle.register
def _mark_alerts(request: messages.MarkAlertsRequest, app: App, _: OnProgress) -> messages.AlertsResult:
    return messages.AlertsResult(alerts=app.agent.alerts.mark(request.ids, request.state))


@handle.register
def _set_preferences(request: messages.SetPreferencesRequest, app: App, _: OnProgress) -> Preferences:
    return app.agent.alerts.update_preferences(**request.changes)


@handle.register
def _set_neighbours(request: messages.SetNeighboursRequest, app: App, _: OnProgress) -> Preferences:
    return app.agent.alerts.set_neighbours(*request.cameras, request.on)


@handle.register
def _add_destination(request: messages.AddDestinationRequest, app: App, _: OnProgress) -> Destination:
    return app.agent.destinations.add(
        request.url, request.least_severity, digests=request.digests, name=request.name
    )


@handle.register
def _rename_destination(request: messages.RenameDestinationRequest, app: App, _: OnProgress) -> Destination:
    return app.agent.destinations.rename(request.destination_id, request.name)


@handle.register
def _remove_destination(
    request: messages.RemoveDestinationRequest, app: App, _: OnProgress
) -> messages.EmptyResult:
    app.agent.destinations.remove(request.destination_id)
    return messages.EmptyResult()


@handle.register
def _test_destinations(
    request: messages.TestDestinationsRequest, app: App, _: OnProgress
) -> messages.DestinationErrors:
    return messages.DestinationErrors(errors=app.agent.destinations.test(request.destination_id))


@handle.register
def _set_mqtt_broker(request: messages.SetMqttBrokerRequest, app: App, _: OnProgress) -> messages.EmptyResult:
    app.agent.destinations.set_broker(request.url)
    return messages.EmptyResult()


@handle.register
def _change_schedule(
    request: messages.ChangeScheduleRequest, app: App, _: OnProgress
) -> messages.SchedulesResult:
    if request.remove:
        app.agent.schedules.remove(request.schedule_id)
    else:
        app.agent.schedules.change(request.schedule_id, request.changes, enabled=request.enabled)
    return messages.SchedulesResult(schedules=app.agent.schedules.all())


@handle.register
def _restore_schedules(
    request: messages.RestoreSchedulesRequest, app: App, _: OnProgress
) -> messages.SchedulesResult:
    app.agent.schedules.restore()
    return messages.SchedulesResult(schedules=app.agent.schedules.all())


@handle.register
def _run_schedule(request: messages.RunScheduleRequest, app: App, _: OnProgress) -> ScheduleRun:
    return app.agent.schedules.run_now(request.schedule_id)


@handle.register
def _rename_camera(
    request: messages.RenameCameraRequest, app: App, _: OnProgress
) -> messages.CameraNameResult:
    return messages.CameraNameResult(
        name=app.agent.cameras.rename(request.camera, request.name, merge=request.merge)
    )


@handle.register
def _remove_camera(
    request: messages.RemoveCameraRequest, app: App, _: OnProgress
) -> messages.CameraNameResult:
    return messages.CameraNameResult(name=app.agent.cameras.remove(request.camera))


@handle.register
def _record_camera_removal(
    request: messages.RecordCameraRemovalRequest, app: App, _: OnProgress
) -> messages.EmptyResult:
    app.agent.cameras.mark_removed(request.name)
    return messages.EmptyResult()


@handle.register
def _analyze(request: messages.AnalyzeRequest, app: App, on_progress: OnProgress) -> ImportResult:
    from agent.ingest.path_hints import PathHints  # These are slow to import.
    from camera.video import StartHints

    options, hints = request.options, None
    if sent := request.file_hints:
        is_order_given = options.date_order is not None
        start_hints = StartHints(sent.date_order, is_order_given, sent.is_counter, sent.local_tag_example)
        hints = PathHints(sent.camera, start_hints)
    with _reporting_detector_errors(), app.using_detector(options.detector):
        return app.agent.analyze(
            request.path,
            camera=options.camera,
            start=options.start,
            describe=options.describe,
            hints=hints,
            progress=on_progress,
        )


@handle.register
def _search(request: messages.SearchRequest, app: App, _: OnProgress) -> Matches:
    if request.start and request.end:
        validate_span(request.start, request.end, UTC)
    given = app.agent.read_filter(request.filter)
    filters = with_options(given, request.cameras, request.labels, request.start, request.end)
    like = request.like_image or request.like_event
    if like is None:
        return app.agent.search(request.text, limit=request.limit, filters=filters)
    return app.agent.similar(like, limit=request.limit, filters=filters)


@handle.register
def _ask(request: messages.AskRequest, app: App, _: OnProgress) -> Answer:
    return app.agent.ask(request.asked, now=request.now, conversation=request.conversation)


@handle.register
def _remove_conversation(
    request: messages.RemoveConversationRequest, app: App, _: OnProgress
) -> messages.ConversationsResult:
    app.agent.conversations.delete(request.conversation)
    return messages.ConversationsResult(conversations=app.agent.conversations.all())


@handle.register
def _look(request: messages.LookRequest, app: App, _: OnProgress) -> LookResult:
    with _reporting_detector_errors():
        return app.agent.look(request.path, request.question, request.at_s)


@handle.register
def _name(request: messages.NameRequest, app: App, _: OnProgress) -> messages.NamesResult:
    if request.event_id is None:
        app.agent.remove_name(request.name)
    else:
        app.agent.add_name(request.name, request.event_id, request.track)
    return messages.NamesResult(names=app.agent.names())


@handle.register
def _protect(request: messages.ProtectRequest, app: App, _: OnProgress) -> Event:
    return app.agent.protect(request.event_id, request.on)


@handle.register
def _delete_events(request: messages.DeleteEventsRequest, app: App, _: OnProgress) -> Deletion:
    return app.agent.browsing.delete(
        request.ids,
        erase_recording=request.erase_recording,
        erase_names=request.erase_names,
        dry_run=request.dry_run,
    )


@handle.register
def _reindex(request: messages.ReindexRequest, app: App, _: OnProgress) -> ReindexResult:
    return app.agent.reindex(forget_missing=request.forget_missing)


@handle.register
def _health(request: messages.HealthRequest, app: App, _: OnProgress) -> HealthReport:
    return app.agent.health.fresh_report()


@handle.register
def _model_in_use(request: messages.ModelInUseRequest, app: App, _: OnProgress) -> messages.ModelInUse:
    return messages.ModelInUse(model=app.engine.call(LocalEngine.model_in_use))


@handle.register
def _model_status(request: messages.ModelStatusRequest, app: App, _: OnProgress) -> messages.ModelStatuses:
    return messages.ModelStatuses(models=app.engine.call(LocalEngine.statuses))


@handle.register
def _children(request: messages.ChildrenRequest, app: App, _: OnProgress) -> messages.ChildStatuses:
    return messages.ChildStatuses(children=app.child_statuses())


@handle.register
def _approve_deletion(request: messages.ApproveDeletionRequest, app: App, _: OnProgress) -> WaitingDeletion:
    return app.agent.approve_deletion(request.waiting_id)


@handle.register
def _choose(request: messages.ChooseRequest, app: App, _: OnProgress) -> ChooseResult:
    return app.engine.call(LocalEngine.choose, request)


@handle.register
def _generate(request: messages.GenerateRequest, app: App, on_progress: OnProgress) -> GenerateResult:
    generation_id = app.engine.call(LocalEngine.start_generation, request)
    try:
        while isinstance(so_far := app.engine.call(LocalEngine.poll_generation, generation_id), str):
            on_progress(Progress(stage="write", done=len(so_far), total=None, text=so_far))
    finally:
        try:
            app.engine.call(LocalEngine.end_generation, generation_id)
        except CommandError as error:
            log.debug("There is nothing left to cancel: %s", error)
    if so_far is None:
        raise CommandError(
            "The engine process was restarted before it had answered. Run the command again.", FAILED
        )
    return so_far


@contextmanager
def _reporting_detector_errors() -> Iterator[None]:
    from camera.detection import DetectorError  # Slow to import.

    try:
        yield
    except DetectorError as error:
        raise CommandError(str(error)) from error
