"""The JSON API. The pages make every change through it, so each has one handler."""

from web.api import description, metrics, phones
from web.api.footage import asking, events, live, playing, spreadsheet, updates, uploads
from web.api.settings import (
    cameras,
    certificates,
    engines,
    notifications,
    rules,
    sessions,
    storage,
    system,
    users,
)

ROUTERS = tuple(
    module.routes
    for module in (
        *(events, spreadsheet, updates, asking, playing, uploads, live),
        *(cameras, certificates, phones, rules, notifications, sessions, users, system, storage, engines),
        *(metrics, description),
    )
)
