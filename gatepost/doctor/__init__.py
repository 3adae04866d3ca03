"""Examines an installation. It downloads nothing and creates nothing."""

from gatepost.doctor.check import Check
from gatepost.doctor.examination import examine

__all__ = ["Check", "examine"]
