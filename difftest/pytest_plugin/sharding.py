"""--difftest-shard: keep this job's shard of the selected cases. Other tests are not affected."""

from dataclasses import asdict

import pytest

from difftest.pytest_plugin.items import CaseTest
from difftest.pytest_plugin.recorder import SHARD
from difftest.report.shards import divide


class Sharding:
    def __init__(self, index: int, count: int) -> None:
        self._index, self._count = index, count

    # Runs last, so that only the tests selected by -k and -m are divided.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        tests = [item for item in items if isinstance(item, CaseTest)]
        if not tests:
            return
        runs = [(test.case.name, test.dtype) for test in tests]
        shard, own = divide(runs, (test.engine for test in tests), self._index, self._count)
        others = dict.fromkeys(test for test, run in zip(tests, runs, strict=True) if run not in own)
        items[:] = [item for item in items if item not in others]
        config.hook.pytest_deselected(items=list(others))
        config.stash[SHARD] = asdict(shard)
        if hasattr(config, "workeroutput"):
            # An empty shard produces no test report to attach this to.
            config.workeroutput["difftest_shard"] = asdict(shard)
