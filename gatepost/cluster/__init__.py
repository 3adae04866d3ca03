"""Runs the models on other machines, through Celery. Needs the `cluster` extra."""

from importlib.util import find_spec

from gatepost.errors import FAILED, CommandError

if not (find_spec("celery") and find_spec("redis")):
    raise CommandError('GATEPOST_BROKER_URL needs Celery: in a clone, run pip install ".[cluster]"', FAILED)
