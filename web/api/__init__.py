"""The JSON API. The pages make every change through it, so each change has one handler."""

from web.api import alerts, ask, cameras, events, footage, system, users

ROUTERS = (
    events.router,
    ask.router,
    events.ask_router,
    footage.router,
    footage.live_router,
    cameras.router,
    cameras.phone_router,
    alerts.router,
    alerts.notification_router,
    users.session_router,
    users.user_router,
    system.router,
    system.engine_router,
    system.metrics_router,
)
