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
from agent.health.report import Problem, sentence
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
from vlm_engine import Question
from vlm_engine.errors import ModelError
from vlm_engine.remote import Endpoint, RemoteEngine, RequestLimits, ServerState
from vlm_engine.remote.endpoint import origin
from vlm_engine.remote.protocol import describe_quirk

log = logging.getLogger(__name__)

FILE_NAME = "engines.json"
MAX_ENGINES = 32

USAGE_FILE_NAME = "engines-use.json"

LIMITS = RequestLimits(total_s=120, retries=0)
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}

# MERGED
# The owner's engines and the task of each. The file is read at every use, so a change holds at once.


@dataclass(frozen=True)
class NewEngine:
    name: str
    url: str
    model: str
    key: str | None = field(default=None, repr=False)
    key_variable: str | None = None
    sends_pictures: bool = False
    daily_cap: int | None = None
    """None is the usual: a cap off this machine, and none on it. 0 is none."""


class EngineRegistry:
    """It needs neither the store nor the data folder's lock."""

    def __init__(self, data: Path, get_zone: ZoneSource, clock: Clock = system_clock) -> None:
        self._document = JsonFile(data / FILE_NAME, EnginesConfig, StoreError)
        self.usage = UsageLog(data, get_zone, clock)

    def config(self) -> EnginesConfig:
        return self._document.read()

    def all(self) -> EngineList:
        choices = self.config()
        return EngineList(
            engines=[self._state(choices, name) for name in choices.engines],
            tasks={task: choices.tasks.get(task, TaskRoute()) for task in TASKS},
        )

    def get(self, name: str) -> EngineState:
        return self._state(self.config(), name)

    def put(self, new: NewEngine) -> EngineState:
        """Adds it, or replaces the one of that name. That one's key is kept only for the same server."""
        entry, name = _checked(new), new.name.lower()
        with self._document.edit() as choices:
            old = choices.engines.get(name)
            if old is None and len(choices.engines) >= MAX_ENGINES:
                raise BadInput(f"there may be at most {MAX_ENGINES} engines")
            if old and not (entry.key or entry.key_variable) and origin(old.url) == origin(entry.url):
                entry = entry.model_copy(update={"key": old.key, "key_variable": old.key_variable})
            choices.engines[name] = entry
        self.usage.start_afresh(name)
        return self.get(name)

    def allow_pictures(self, name: str, is_allowed: bool) -> EngineState:
        with self._document.edit() as choices:
            entry = _find(choices, name)
            choices.engines[name.lower()] = entry.model_copy(update={"sends_pictures": is_allowed})
        return self.get(name)

    def remove(self, name: str) -> None:
        """Its tasks go back to the built-in engine."""
        with self._document.edit() as choices:
            _find(choices, name)
            del choices.engines[name := name.lower()]
            choices.tasks = {task: route for task, route in choices.tasks.items() if route.engine != name}
        self.usage.forget(name)

    def assign(self, routes: Mapping[EngineTask, TaskRoute]) -> EngineList:
        """All of them, or none."""
        with self._document.edit() as choices:
            for task, route in routes.items():
                if (name := route.engine.lower()) == LOCAL:
                    choices.tasks.pop(task, None)
                else:
                    _check_route(task, route, _find(choices, name))
                    choices.tasks[task] = TaskRoute(engine=name, fallback=route.fallback)
        return self.all()

    def open(self, name: str, limits: RequestLimits | None = None) -> RemoteEngine:
        return self.open_entry(name.lower(), _find(self.config(), name), limits)

    def open_entry(self, name: str, entry: EngineEntry, limits: RequestLimits | None) -> RemoteEngine:
        return RemoteEngine(entry.endpoint(), limits, _StoredRecord(self.usage, name, entry.daily_cap))

    def effective_config(self) -> EnginesConfig:
        """While the file cannot be read, nothing leaves the machine."""
        try:
            return self.config()
        except StoreError as error:
            log.warning("The built-in engine does every task: %s", error)
            return EnginesConfig()

    def external_hosts(self) -> list[ExternalHost]:
        choices = self.effective_config()
        return [
            ExternalHost(host=_destination(entry), tasks=tasks, pictures=entry.sends_pictures)
            for name, entry in choices.engines.items()
            if (tasks := _tasks_of(choices, name)) and not entry.keyless_endpoint.is_on_this_machine
        ]

    def _state(self, choices: EnginesConfig, name: str) -> EngineState:
        entry, use = _find(choices, name), self.usage.use(name := name.lower())
        return EngineState(
            name=name,
            url=entry.url,
            model=entry.model,
            has_key=bool(entry.key or entry.key_variable),
            key_variable=entry.key_variable,
            on_this_machine=entry.keyless_endpoint.is_on_this_machine,
            may_see_pictures=entry.keyless_endpoint.may_see_pictures,
            tasks=_tasks_of(choices, name),
            daily_cap=entry.daily_cap or None,
            requests_today=use.requests,
            failures_today=use.failures,
            fallbacks_today=use.fallbacks,
            last_fault=use.last_fault,
            failed_at=use.failed_at,
            quirks=list(dict.fromkeys(map(describe_quirk, use.quirks))),
        )


def engine_problems(engines: EngineRegistry) -> Iterator[Problem]:
    for name in engines.config().engines:
        if (engine := engines.get(name)).failed_at:
            yield Problem(
                component="models",
                kind="engine_failed",
                level="notice",
                summary=f"A request to the engine {name} failed on {engine.failed_at:%a %Y-%m-%d %H:%M}",
                detail=f"Failures today: {engine.failures_today:,}, fallbacks: {engine.fallbacks_today:,}. "
                f"The last: {sentence(engine.last_fault or '')}",
                remedy=f"Mend that, then test it on the Engines page, or run: gatepost engine test {name}",
            )


def _find(choices: EnginesConfig, name: str) -> EngineEntry:
    if entry := choices.engines.get(name.lower()):
        return entry
    others = f"there are: {', '.join(choices.engines)}" if choices.engines else "none has been added"
    raise NotFound(f"no engine is named {name[:40]!r}; {others}")


def _tasks_of(choices: EnginesConfig, name: str) -> list[EngineTask]:
    return [task for task in TASKS if choices.tasks.get(task, TaskRoute()).engine == name]


def _destination(entry: EngineEntry) -> str:
    is_passed_on = Endpoint(entry.url, "").is_on_this_machine
    return "Ollama's cloud" if is_passed_on else urlsplit(entry.url).hostname or ""


def _check_route(task: EngineTask, route: TaskRoute, entry: EngineEntry) -> None:
    if entry.keyless_endpoint.may_see_pictures:
        return
    blind = f"{route.engine} is off this machine and may not see pictures"
    if task in IMAGE_TASKS:
        raise BadInput(f"{blind}, so it cannot {task}; allow it pictures, or give it only ask and review")
    if not route.fallback:
        raise BadInput(f"{blind}, so {task} needs the built-in engine as its fallback")


def _checked(new: NewEngine) -> EngineEntry:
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
    usual_cap = 0 if endpoint.is_on_this_machine else DEFAULT_DAILY_CAP
    return EngineEntry(
        url=endpoint.url,
        model=model,
        key=endpoint.key,
        key_variable=new.key_variable,
        sends_pictures=new.sends_pictures,
        daily_cap=usual_cap if new.daily_cap is None else new.daily_cap,
    )


# MERGED
# Counts each engine's requests and failures by the site's day, for every process.


class UsageLog:
    def __init__(self, data: Path, get_zone: ZoneSource, clock: Clock) -> None:
        self._document, self._get_zone, self._clock = (
            JsonFile(data / USAGE_FILE_NAME, UsageFile, StoreError),
            get_zone,
            clock,
        )

    def use(self, name: str) -> EngineUsage:
        return self._today(self._document.read(), name)

    def spend(self, name: str, cap: int) -> None:
        with self._editing(name) as use:
            if cap and use.requests >= cap:
                raise ModelError(f"Engine {name} has had its {cap:,} requests for today")
            use.requests += 1

    def learn(self, name: str, quirk: str) -> None:
        with self._editing(name) as use:
            use.quirks = sorted({*use.quirks, quirk})

    def note_failure(self, name: str, cause: str, *, fell_back: bool) -> None:
        """It raises nothing, so that a full disk does not stop the fallback too."""
        try:
            with self._editing(name) as use:
                use.failures, use.fallbacks = use.failures + 1, use.fallbacks + fell_back
                use.last_fault, use.failed_at = cause, self._clock().astimezone(self._get_zone())
        except StoreError as error:
            log.warning("A failure of engine %s goes unrecorded: %s", name, error)

    def start_afresh(self, name: str) -> None:
        """Today's requests still count."""
        with self._document.edit() as uses:
            use = self._today(uses, name)
            uses.engines[name] = EngineUsage(day=use.day, requests=use.requests)

    def forget(self, name: str) -> None:
        with self._document.edit() as uses:
            uses.engines.pop(name, None)

    @contextmanager
    def _editing(self, name: str) -> Iterator[EngineUsage]:
        with self._document.edit() as uses:
            use = uses.engines[name] = self._today(uses, name)
            yield use

    def _today(self, uses: UsageFile, name: str) -> EngineUsage:
        use, today = uses.engines.get(name, EngineUsage()), self._clock().astimezone(self._get_zone()).date()
        if use.day == today:
            return use
        return use.model_copy(update={"day": today, "requests": 0, "failures": 0, "fallbacks": 0})


class _StoredRecord(ServerState):
    """A request that cannot be counted is not sent."""

    def __init__(self, ledger: UsageLog, name: str, cap: int) -> None:
        super().__init__()
        self._ledger, self._name, self._cap = ledger, name, cap

    def quirks(self) -> frozenset[str]:
        with _as_model_error():
            return frozenset(self._ledger.use(self._name).quirks)

    def add_quirk(self, quirk: str) -> None:
        with _as_model_error():
            self._ledger.learn(self._name, quirk)

    def count_request(self) -> None:
        with _as_model_error():
            self._ledger.spend(self._name, self._cap)


@contextmanager
def _as_model_error() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise ModelError(str(error)) from error


# MERGED
# Tries an engine on each kind of request that the tasks make. It sends nothing from any camera.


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
    """What was known of its server is learned again, since that may have been upgraded."""
    remote = engines.open(name, LIMITS)
    engines.usage.start_afresh(name.lower())
    steps = [_step("text", lambda: remote.generate("Say hello in one word.", (), 16).text)]
    if steps[0].ok:
        steps.append(_step("yes or no", lambda: _yes_or_no(remote)))
        prompt = "What colour is grass? Answer as JSON."
        steps.append(_step("JSON", lambda: remote.generate(prompt, (), 48, schema=_SCHEMA).text))
        if remote.may_see_pictures:
            steps.append(_step("picture", lambda: _colour(remote)))
    return EngineTestResult(ok=all(step.ok for step in steps), steps=steps, quirks=engines.get(name).quirks)


def _step(name: str, ask: Callable[[], str]) -> EngineTestStep:
    began_s = time.monotonic()
    try:
        is_ok, detail = True, " ".join(ask().split())[:200]
    except ModelError as error:
        is_ok, detail = False, str(error)
    return EngineTestStep(name=name, ok=is_ok, detail=detail, seconds=round(time.monotonic() - began_s, 2))


def _yes_or_no(remote: RemoteEngine) -> str:
    choice = remote.decide(Question("Is a dog an animal?"))
    return f"{choice.answer} ({choice.probability:.0%})" if choice.is_graded else choice.answer


def _colour(remote: RemoteEngine) -> str:
    red = Image.new("RGB", (256, 256), (220, 20, 20))
    said = remote.generate("What color is this picture? Answer in one word.", [red], 16).text
    if "red" not in said.lower():  # Some servers drop a picture that their model cannot take.
        raise ModelError(f"It was shown a red square, and said: {said[:200]}")
    return said
