"""Under pytest-xdist, send the tests that share a reference to one worker."""

import re

from xdist.scheduler import LoadGroupScheduling

_CASE_TEST = re.compile(r"(.*\.ya?ml)::[\w.+-]+(\[\w+\])?", re.IGNORECASE)


class CaseScheduling(LoadGroupScheduling):
    """A scheduler that groups tests by case file and dtype.

    The `xdist_group` marker is not used: it needs --dist loadgroup, and in some releases it changes the test ids.
    """

    def _split_scope(self, nodeid: str) -> str:
        if case := _CASE_TEST.fullmatch(nodeid):
            return f"{case[1]}::{case[2] or ''}"
        return super()._split_scope(nodeid)
