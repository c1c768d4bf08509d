"""Recover fields that early format 1 files hold only inside English sentences.

This is the one module that reads difftest's own messages, and its phrases are frozen: they are those of the old files,
whatever the messages say today. Each function takes one stored record and returns the fields that its text implies.
A reader uses them for the keys that the record lacks. report.json omits a key whose value is the implied one, so a
stored report is written back unchanged.
"""

import re
from typing import Any

from difftest.findings import IDLE_EXPERTS, Code

Json = dict[str, Any]


def finding(stored: Json) -> Json:
    message = str(stored.get("message"))
    built_by = re.search(r"^Built by (.*)", message, re.MULTILINE)
    return {
        "exception_type": _exception_type(stored.get("code"), message),
        "signature": None,
        "sizes": {},
        "built_by": built_by and built_by[1],
        "after_reload": None,
        "quotes_input": f'"{stored.get("input")}"' in message,
        "effort": None,
    }


def gap(stored: Json) -> Json:
    return {"code": IDLE_EXPERTS if str(stored.get("reason")).startswith("No token reached") else None}


def engine_result(stored: Json) -> Json:
    return {"unfinished": stored.get("reason") == "The run ended before this was tested.", "tensors": None}


def crash(stored: Json) -> Json:
    raised = stored["kind"] == "raised"
    return {
        "exception_type": _exception_type(Code.EXCEPTION if raised else stored["kind"], stored["exception"]),
        "cause": "substitute" if raised and ", difftest/" in (stored["frame"] or "") else None,
    }


def _exception_type(code: str | None, text: str) -> str | None:
    found = re.search(r"^[\w.]+" if code == Code.EXCEPTION else r"\w*(Error|Exception)\b", text)
    return found[0] if found and code in (Code.EXCEPTION, Code.KILLED) else None
