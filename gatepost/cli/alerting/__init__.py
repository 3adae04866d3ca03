"""`rule`, `alert`, `mode`, `notify` and `schedule`."""

from gatepost.cli.alerting import alerts, notify, rules, schedules

GROUPS = {"rule": rules.app, "alert": alerts.app, "notify": notify.app, "schedule": schedules.app}
mode = alerts.mode
