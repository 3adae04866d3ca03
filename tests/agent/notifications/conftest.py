from tests.agent.alerts.rig import receiver, rig

__all__ = ["receiver", "rig"]
