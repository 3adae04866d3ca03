"""The pages. They only read, and their scripts make changes through the API."""

from web.pages import asking, digests, entry, installing, live, review, rules, settings, timeline

ROUTERS = tuple(
    each.routes for each in (review, live, timeline, asking, digests, rules, settings, entry, installing)
)
