"""The pages. They only read, and their scripts make changes through the API."""

from web.pages import footage, setup

ROUTERS = (footage.router, setup.router)
