"""The owner's engines and the task of each. The file is read at every use, so a change holds at once."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path
from urllib.parse import urlsplit

from agent.clock import Clock, system_clock
from agent.engines.entries import (
    LOCAL,
    PICTURES_ONLY,
    TASKS,
    USUAL_CAP,
    Choices,
    EngineList,
    EngineState,
    Entry,
    Outflow,
    Route,
    Task,
)
from agent.engines.ledger import Ledger, StoredRecord
from agent.errors import BadInput, NotFound, StoreError
from common.json_file import JsonFile
from vlm_engine.errors import ModelError
from vlm_engine.remote import Endpoint, Limits, RemoteEngine
from vlm_engine.remote.endpoint import origin
from vlm_engine.remote.quirks import meaning

FILE_NAME = "engines.json"
MOST_ENGINES = 32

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
    """None is the usual: a cap off this machine, and none on it. 0 is none."""


class Engines:
    """It needs neither the store nor the data folder's lock."""

    def __init__(self, data: Path, zone: tzinfo, clock: Clock = system_clock) -> None:
        self._document = JsonFile(data / FILE_NAME, Choices, StoreError)
        self.ledger = Ledger(data, zone, clock)

    def choices(self) -> Choices:
        return self._document.read()

    def all(self) -> EngineList:
        choices = self.choices()
        return EngineList(
            engines=[self._state(choices, name) for name in choices.engines],
            tasks={task: choices.tasks.get(task, Route()) for task in TASKS},
        )

    def get(self, name: str) -> EngineState:
        return self._state(self.choices(), name)

    def put(self, new: NewEngine) -> EngineState:
        """Adds it, or replaces the one of that name. That one's key is kept only for the same server."""
        entry, name = _checked(new), new.name.lower()
        with self._document.edit() as choices:
            old = choices.engines.get(name)
            if old is None and len(choices.engines) >= MOST_ENGINES:
                raise BadInput(f"there may be at most {MOST_ENGINES} engines")
            if old and not (entry.key or entry.key_variable) and origin(old.url) == origin(entry.url):
                entry = entry.model_copy(update={"key": old.key, "key_variable": old.key_variable})
            choices.engines[name] = entry
        self.ledger.start_afresh(name)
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
        self.ledger.forget(name)

    def assign(self, routes: Mapping[Task, Route]) -> EngineList:
        """All of them, or none."""
        with self._document.edit() as choices:
            for task, route in routes.items():
                if (name := route.engine.lower()) == LOCAL:
                    choices.tasks.pop(task, None)
                else:
                    _check_route(task, route, _find(choices, name))
                    choices.tasks[task] = Route(engine=name, fallback=route.fallback)
        return self.all()

    def open(self, name: str, limits: Limits | None = None) -> RemoteEngine:
        return self.open_entry(name.lower(), _find(self.choices(), name), limits)

    def open_entry(self, name: str, entry: Entry, limits: Limits | None) -> RemoteEngine:
        return RemoteEngine(entry.endpoint(), limits, StoredRecord(self.ledger, name, entry.daily_cap))

    def in_force(self) -> Choices:
        """While the file cannot be read, nothing leaves the machine."""
        try:
            return self.choices()
        except StoreError as error:
            log.warning("The built-in engine does every task: %s", error)
            return Choices()

    def outflows(self) -> list[Outflow]:
        choices = self.in_force()
        return [
            Outflow(host=_destination(entry), tasks=tasks, pictures=entry.sends_pictures)
            for name, entry in choices.engines.items()
            if (tasks := _tasks_of(choices, name)) and not entry.place.is_on_this_machine
        ]

    def _state(self, choices: Choices, name: str) -> EngineState:
        entry, use = _find(choices, name), self.ledger.use(name := name.lower())
        return EngineState(
            name=name,
            url=entry.url,
            model=entry.model,
            has_key=bool(entry.key or entry.key_variable),
            key_variable=entry.key_variable,
            on_this_machine=entry.place.is_on_this_machine,
            may_see_pictures=entry.place.may_see_pictures,
            tasks=_tasks_of(choices, name),
            daily_cap=entry.daily_cap or None,
            requests_today=use.requests,
            failures_today=use.failures,
            fallbacks_today=use.fallbacks,
            last_fault=use.last_fault,
            failed_at=use.failed_at,
            quirks=list(dict.fromkeys(map(meaning, use.quirks))),
        )


def _find(choices: Choices, name: str) -> Entry:
    if entry := choices.engines.get(name.lower()):
        return entry
    others = f"there are: {', '.join(choices.engines)}" if choices.engines else "none has been added"
    raise NotFound(f"no engine is named {name[:40]!r}; {others}")


def _tasks_of(choices: Choices, name: str) -> list[Task]:
    return [task for task in TASKS if choices.tasks.get(task, Route()).engine == name]


def _destination(entry: Entry) -> str:
    is_passed_on = Endpoint(entry.url, "").is_on_this_machine
    return "Ollama's cloud" if is_passed_on else urlsplit(entry.url).hostname or ""


def _check_route(task: Task, route: Route, entry: Entry) -> None:
    if entry.place.may_see_pictures:
        return
    blind = f"{route.engine} is off this machine and may not see pictures"
    if task in PICTURES_ONLY:
        raise BadInput(f"{blind}, so it cannot {task}; allow it pictures, or give it only ask and review")
    if not route.fallback:
        raise BadInput(f"{blind}, so {task} needs the built-in engine as its fallback")


def _checked(new: NewEngine) -> Entry:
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
    usual_cap = 0 if endpoint.is_on_this_machine else USUAL_CAP
    return Entry(
        url=endpoint.url,
        model=model,
        key=endpoint.key,
        key_variable=new.key_variable,
        sends_pictures=new.sends_pictures,
        daily_cap=usual_cap if new.daily_cap is None else new.daily_cap,
    )
