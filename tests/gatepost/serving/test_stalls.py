"""Which children are taken to be stuck."""

import pytest

from camera.live.reports import LinkReport, SightReport
from gatepost.serving.stalls import Look, Stalls

ONLINE, OFFLINE = LinkReport("a", 0, True, 0), LinkReport("a", 0, False, None)
SEEN = SightReport("a", 0, 2, "unanalysed", "all", "the detector is loading")


@pytest.mark.parametrize(
    ("has_cameras", "reports", "engine_cpu_s_a_look", "stalled"),
    [
        (False, [], None, set()),
        (True, [ONLINE, SEEN], 1.0, set()),
        (True, [OFFLINE], None, set()),
        (True, [ONLINE, OFFLINE], None, set()),
        (True, [], None, {"recorder"}),
        (True, [ONLINE], None, {"perception"}),
        (False, [], 0.001, {"engine"}),
    ],
)
def test_only_a_child_that_owes_work_and_does_none_is_stuck(
    has_cameras, reports, engine_cpu_s_a_look, stalled
):
    stalls, found = Stalls(), set()
    for number in range(100):
        for report in reports:
            stalls.hear(report)
        is_asked = engine_cpu_s_a_look is not None
        found.update(stalls.find(Look(has_cameras, is_asked, number * (engine_cpu_s_a_look or 0))))
    assert found == stalled
