"""The pages. They only read, and their scripts make changes through the API."""

from web.pages import footage, setup

ROUTERS = (
    *(
        footage.router,
        footage.live_router,
        footage.timeline_router,
        footage.digests_router,
        footage.ask_router,
    ),
    *(setup.router, setup.rules_router, setup.public_router, setup.pwa_router),
)
