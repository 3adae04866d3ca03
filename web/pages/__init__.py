"""The pages. They only read, and their scripts make changes through the API."""

from web.pages import ask, footage, rules, setup

ROUTERS = (footage.router, ask.router, rules.router, setup.router)
