"""`difftest doctor`: check that this machine can test, and measure how close its rounding comes to the limits."""

from difftest.doctor.diagnosis import Diagnosis
from difftest.doctor.examination import examine

__all__ = ["Diagnosis", "examine"]
