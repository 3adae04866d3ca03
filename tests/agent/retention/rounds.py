"""Rounds of retention under clocks that a test sets."""

from datetime import timedelta

from agent.db.database import RETENTION_APPROVAL, write_meta
from agent.retention.policy import RetentionLimits
from agent.retention.report import read_last_report
from agent.retention.service import RetentionService
from tests.agent.live import at


class Serve:
    """Retention during one run of `serve`. Creating another one simulates a restart."""

    def __init__(self, rig, **limits):
        self.rig, self.steady_s = rig, 0.0
        self.limits = RetentionLimits(**{"min_free_bytes": 0} | limits)
        self.retention = RetentionService(rig.agent._ctx, lambda: self.limits, lambda: self.steady_s)
        self.retention.run()

    def run(self, seconds=20, *, jump_s=0):
        """Lets time pass, moves the wall clock by a further `jump_s`, and runs one round."""
        self.steady_s += seconds
        self.rig.site.now += timedelta(seconds=seconds + jump_s)
        self.retention.run()

    def approve(self):
        self.rig.agent.approve_deletion()
        self.run()

    def kinds(self):
        return [problem.kind for problem in self.retention.problems()]


def age(rig, now_s=None, **limits):
    """Restarts at `now_s`, and approves the time that passed and any deletion that then waits."""
    Serve(rig)
    rig.site.now = rig.site.now if now_s is None else at(now_s)
    serve = Serve(rig, **limits)
    with rig.agent._ctx.database.write() as session:  # `approve_deletion` refuses unless something waits.
        write_meta(session, RETENTION_APPROVAL, repr(read_last_report(session).running_s))
    serve.run(0)
    if rig.agent.storage_report().waiting:
        rig.agent.approve_deletion()
        serve.run(0)
    return serve


def pad(path, size_bytes):
    """Grows a segment with an MP4 box that players skip. The bytes are really allocated."""
    box_bytes = size_bytes - path.stat().st_size
    with path.open("ab") as file:
        file.write(box_bytes.to_bytes(4, "big") + b"free" + bytes(box_bytes - 8))
    return path
