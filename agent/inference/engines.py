"""The remote engines, the tasks assigned to each, and their daily usage."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from PIL import Image

from agent.errors import BadInput, NotFound, StoreError
from agent.health.report import Problem
from agent.inference.schemas import (
    DEFAULT_DAILY_CAP,
    IMAGE_TASKS,
    LOCAL,
    TASKS,
    EngineEntry,
    EngineList,
    EnginesConfig,
    EngineState,
    EngineTask,
    EngineUsage,
    ExternalHost,
    TaskRoute,
    UsageFile,
)
from agent.schemas import Result
from agent.times import Clock, ZoneSource, system_clock
from common.json_file import JsonFile
from common.text import as_sentence, format_count, format_datetime
from vlm_engine import Question
from vlm_engine.errors import ModelError
from vlm_engine.remote import Endpoint, RemoteEngine, RequestLimits, ServerState
from vlm_engine.remote.endpoint import origin
from vlm_engine.remote.protocol import describe_quirk

FILE_NAME = "engines.json"
USAGE_FILE_NAME = "engines-use.json"
MAX_ENGINES = 32

_TEST_LIMITS = RequestLimits(total_s=120, retries=0)
_TEST_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NewEngine:
    name: str
    url: str
    model: str
    key: str | None = field(default=None, repr=False)
    key_variable: str | None = None
    sends_pictures: bool = False
    daily_cap: int | None = None
    """0 is no limit. None is the default: `DEFAULT_DAILY_CAP`, or no limit for an engine on this machine."""


class EngineRegistry:
    """Reads and edits `engines.json`. It needs neither the store nor the data folder's lock.

    The file is read at every use, so a change applies at once in every process.
    """

    def __init__(self, data: Path, get_zone: ZoneSource, clock: Clock = system_clock) -> None:
        self._file = JsonFile(data / FILE_NAME, EnginesConfig, StoreError)
        self.usage = UsageLog(data, get_zone, clock)

    def config(self) -> EnginesConfig:
        return self._file.read()

    def all(self) -> EngineList:
        config = self.config()
        return EngineList(
            engines=[self._state(config, name) for name in config.engines],
            tasks={task: config.tasks.get(task, TaskRoute()) for task in TASKS},
        )

    def get(self, name: str) -> EngineState:
        return self._state(self.config(), name)

    def put(self, new: NewEngine) -> EngineState:
        """Adds or replaces an engine. A replaced engine's key is kept only if the server is the same."""
        entry, name = _validate(new), new.name.lower()
        with self._file.edit() as config:
            old = config.engines.get(name)
            if old is None and len(config.engines) >= MAX_ENGINES:
                raise BadInput(f"there may be at most {MAX_ENGINES} engines")
            if old and not (entry.key or entry.key_variable) and origin(old.url) == origin(entry.url):
                entry = entry.model_copy(update={"key": old.key, "key_variable": old.key_variable})
            config.engines[name] = entry
        self.usage.reset(name)
        return self.get(name)

    def allow_pictures(self, name: str, is_allowed: bool) -> EngineState:
        with self._file.edit() as config:
            entry = _find(config, name)
            config.engines[name.lower()] = entry.model_copy(update={"sends_pictures": is_allowed})
        return self.get(name)

    def remove(self, name: str) -> None:
        """Removes an engine. Its tasks go back to the built-in engine."""
        with self._file.edit() as config:
            _find(config, name)
            del config.engines[name := name.lower()]
            config.tasks = {task: route for task, route in config.tasks.items() if route.engine != name}
        self.usage.forget(name)

    def assign(self, routes: Mapping[EngineTask, TaskRoute]) -> EngineList:
        """Assigns tasks to engines. If one route is refused, none is saved."""
        with self._file.edit() as config:
            for task, route in routes.items():
                if (name := route.engine.lower()) == LOCAL:
                    config.tasks.pop(task, None)
                else:
                    _check_route(task, route, _find(config, name))
                    config.tasks[task] = TaskRoute(engine=name, fallback=route.fallback)
        return self.all()

    def open(self, name: str, limits: RequestLimits | None = None) -> RemoteEngine:
        return self.open_entry(name.lower(), _find(self.config(), name), limits)

    def open_entry(self, name: str, entry: EngineEntry, limits: RequestLimits | None) -> RemoteEngine:
        return RemoteEngine(entry.endpoint(), limits, _StoredServerState(self.usage, name, entry.daily_cap))

    def effective_config(self) -> EnginesConfig:
        """Returns the config, or an empty one if it cannot be read, so that nothing leaves the machine."""
        try:
            return self.config()
        except StoreError as error:
            log.warning("The built-in engine does every task: %s", error)
            return EnginesConfig()

    def external_hosts(self) -> list[ExternalHost]:
        config = self.effective_config()
        return [
            ExternalHost(host=_destination(entry), tasks=tasks, pictures=entry.sends_pictures)
            for name, entry in config.engines.items()
            if (tasks := _tasks_of(config, name)) and not entry.keyless_endpoint.is_on_this_machine
        ]

    def _state(self, config: EnginesConfig, name: str) -> EngineState:
        entry, name = _find(config, name), name.lower()
        usage = self.usage.get(name)
        return EngineState(
            name=name,
            url=entry.url,
            model=entry.model,
            has_key=bool(entry.key or entry.key_variable),
            key_variable=entry.key_variable,
            on_this_machine=entry.keyless_endpoint.is_on_this_machine,
            may_see_pictures=entry.keyless_endpoint.may_see_pictures,
            tasks=_tasks_of(config, name),
            daily_cap=entry.daily_cap or None,
            requests_today=usage.requests,
            failures_today=usage.failures,
            fallbacks_today=usage.fallbacks,
            last_fault=usage.last_fault,
            failed_at=usage.failed_at,
            quirks=list(dict.fromkeys(map(describe_quirk, usage.quirks))),
        )


def engine_problems(engines: EngineRegistry) -> Iterator[Problem]:
    for name in engines.config().engines:
        if (engine := engines.get(name)).failed_at:
            yield Problem(
                component="models",
                kind="engine_failed",
                level="notice",
                summary=f"A request to the engine {name} failed on {format_datetime(engine.failed_at)}",
                detail=f"Failures today: {engine.failures_today:,}, fallbacks: {engine.fallbacks_today:,}. "
                f"The last: {as_sentence(engine.last_fault or '')}",
                remedy=f"Fix that, then test it on the Engines page, or run: gatepost engine test {name}",
            )


def _find(config: EnginesConfig, name: str) -> EngineEntry:
    if entry := config.engines.get(name.lower()):
        return entry
    others = f"there are: {', '.join(config.engines)}" if config.engines else "none has been added"
    raise NotFound(f"no engine is named {name[:40]!r}; {others}")


def _tasks_of(config: EnginesConfig, name: str) -> list[EngineTask]:
    return [task for task in TASKS if config.tasks.get(task, TaskRoute()).engine == name]


def _destination(entry: EngineEntry) -> str:
    """Names where an external engine's requests go. A local Ollama forwards its cloud models."""
    is_forwarded = Endpoint(entry.url, "").is_on_this_machine
    return "Ollama's cloud" if is_forwarded else urlsplit(entry.url).hostname or ""


def _check_route(task: EngineTask, route: TaskRoute, entry: EngineEntry) -> None:
    if entry.keyless_endpoint.may_see_pictures:
        return
    refusal = f"{route.engine} is off this machine and may not see pictures"
    if task in IMAGE_TASKS:
        raise BadInput(f"{refusal}, so it cannot {task}; allow it pictures, or give it only ask and review")
    if not route.fallback:
        raise BadInput(f"{refusal}, so {task} needs the built-in engine as its fallback")


def _validate(new: NewEngine) -> EngineEntry:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,39}", new.name) or new.name.lower() == LOCAL:
        raise BadInput(f"an engine's name is up to 40 letters, digits, dots and dashes, and is not {LOCAL}")
    if not (0 < len(model := new.model.strip()) <= 200 and model.isprintable()):
        raise BadInput("a model's name is one line of up to 200 characters")
    if new.key_variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", new.key_variable):
        raise BadInput("give the name of the key's variable, such as OPENAI_API_KEY, and not its value")
    try:
        endpoint = Endpoint(new.url, model, (new.key or "").strip() or None)
    except ModelError as error:
        raise BadInput(str(error)) from None
    default_cap = 0 if endpoint.is_on_this_machine else DEFAULT_DAILY_CAP
    return EngineEntry(
        url=endpoint.url,
        model=model,
        key=endpoint.key,
        key_variable=new.key_variable,
        sends_pictures=new.sends_pictures,
        daily_cap=default_cap if new.daily_cap is None else new.daily_cap,
    )


class UsageLog:
    """Counts each engine's requests and failures for the site's day, in a file that all processes share."""

    def __init__(self, data: Path, get_zone: ZoneSource, clock: Clock) -> None:
        self._file = JsonFile(data / USAGE_FILE_NAME, UsageFile, StoreError)
        self._get_zone, self._clock = get_zone, clock

    def get(self, name: str) -> EngineUsage:
        return self._today(self._file.read(), name)

    def count_request(self, name: str, cap: int) -> None:
        with self._editing(name) as usage:
            if cap and usage.requests >= cap:
                raise ModelError(
                    f"Engine {name} has reached its limit of {format_count(cap, 'request')} for today"
                )
            usage.requests += 1

    def add_quirk(self, name: str, quirk: str) -> None:
        with self._editing(name) as usage:
            usage.quirks = sorted({*usage.quirks, quirk})

    def note_failure(self, name: str, cause: str, *, fell_back: bool) -> None:
        """Records a failure. It never raises, so that a full disk does not prevent the fallback."""
        try:
            with self._editing(name) as usage:
                usage.failures += 1
                if fell_back:
                    usage.fallbacks += 1
                usage.last_fault, usage.failed_at = cause, self._clock().astimezone(self._get_zone())
        except StoreError as error:
            log.warning("A failure of engine %s could not be recorded: %s", name, error)

    def reset(self, name: str) -> None:
        """Forgets an engine's failures and quirks. Today's requests still count towards its cap."""
        with self._file.edit() as contents:
            usage = self._today(contents, name)
            contents.engines[name] = EngineUsage(day=usage.day, requests=usage.requests)

    def forget(self, name: str) -> None:
        with self._file.edit() as contents:
            contents.engines.pop(name, None)

    @contextmanager
    def _editing(self, name: str) -> Iterator[EngineUsage]:
        with self._file.edit() as contents:
            usage = contents.engines[name] = self._today(contents, name)
            yield usage

    def _today(self, contents: UsageFile, name: str) -> EngineUsage:
        usage = contents.engines.get(name, EngineUsage())
        today = self._clock().astimezone(self._get_zone()).date()
        if usage.day == today:
            return usage
        return usage.model_copy(update={"day": today, "requests": 0, "failures": 0, "fallbacks": 0})


class _StoredServerState(ServerState):
    """Keeps a server's quirks and request count in the `UsageLog`. An uncounted request is not sent."""

    def __init__(self, usage: UsageLog, name: str, cap: int) -> None:
        super().__init__()
        self._usage, self._name, self._cap = usage, name, cap

    def quirks(self) -> frozenset[str]:
        with _as_model_error():
            return frozenset(self._usage.get(self._name).quirks)

    def add_quirk(self, quirk: str) -> None:
        with _as_model_error():
            self._usage.add_quirk(self._name, quirk)

    def count_request(self) -> None:
        with _as_model_error():
            self._usage.count_request(self._name, self._cap)


@contextmanager
def _as_model_error() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise ModelError(str(error)) from error


class EngineTestStep(Result):
    name: str
    ok: bool
    detail: str
    seconds: float


class EngineTestResult(Result):
    ok: bool
    steps: list[EngineTestStep]
    quirks: list[str]


def try_engine(engines: EngineRegistry, name: str) -> EngineTestResult:
    """Tries each kind of request on an engine, without sending anything from a camera.

    Its quirks are learned again, since the server may have been upgraded.
    """
    remote = engines.open(name, _TEST_LIMITS)
    engines.usage.reset(name.lower())
    steps = [_run_step("text", lambda: remote.generate("Say hello in one word.", (), 16).text)]
    if steps[0].ok:
        steps.append(_run_step("yes or no", lambda: _test_choice(remote)))
        prompt = "What colour is grass? Answer as JSON."
        steps.append(_run_step("JSON", lambda: remote.generate(prompt, (), 48, schema=_TEST_SCHEMA).text))
        if remote.may_see_pictures:
            steps.append(_run_step("picture", lambda: _test_image(remote)))
    return EngineTestResult(ok=all(step.ok for step in steps), steps=steps, quirks=engines.get(name).quirks)


def _run_step(name: str, ask: Callable[[], str]) -> EngineTestStep:
    started_s = time.monotonic()
    try:
        is_ok, detail = True, " ".join(ask().split())[:200]
    except ModelError as error:
        is_ok, detail = False, str(error)
    return EngineTestStep(name=name, ok=is_ok, detail=detail, seconds=round(time.monotonic() - started_s, 2))


def _test_choice(remote: RemoteEngine) -> str:
    choice = remote.decide(Question("Is a dog an animal?"))
    return f"{choice.answer} ({choice.probability:.0%})" if choice.is_graded else choice.answer


def _test_image(remote: RemoteEngine) -> str:
    red = Image.new("RGB", (256, 256), (220, 20, 20))
    reply = remote.generate("What color is this picture? Answer in one word.", [red], 16).text
    if "red" not in reply.lower():  # Some servers drop an image that their model cannot take.
        raise ModelError(f"It was shown a red square, and said: {reply[:200]}")
    return reply
