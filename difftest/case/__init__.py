"""Read and validate cases: what to compare, in which engines, on which inputs."""

from difftest.case.discovery import case_files, is_case_file, unique_names
from difftest.case.load import load_case, load_targets
from difftest.case.model import Case, Expectation, Input, Requires, Setup, Tiny, Tolerance
from difftest.case.overrides import Overrides

__all__ = [
    "Case",
    "Expectation",
    "Input",
    "Overrides",
    "Requires",
    "Setup",
    "Tiny",
    "Tolerance",
    "case_files",
    "is_case_file",
    "load_case",
    "load_targets",
    "unique_names",
]
