"""Run the output stage's requests on an engine, and give up on those that will never end."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from difftest.engines.sampling import SamplingClient
from difftest.observe import progress
from difftest.trace import records, sampling
from difftest.trace.sampling import Generated, OutputPlan, OutputRequest, Reply, Rules

_IDLE_TURNS, _IDLE_SECONDS = 5, 3.0
"""A request is lost if the scheduler has this many turns, over this long, and runs none of the open requests."""
_STEPS_BEFORE_PREEMPTING = 3


def run(client: SamplingClient, plan: OutputPlan, folder: Path) -> None:
    """Send the requests that the engine supports, and write their replies to `folder`."""
    generated = Generated(rules=client.rules())
    for request in plan.requests:
        if request.given and (reason := _refusal(request, generated.rules)):
            generated.replies[request.name] = Reply(state="refused", refusal=reason)
    plan = replace(plan, requests=[request for request in plan.requests if _applies(request, generated.rules)])
    (folder / sampling.STEPS).mkdir(parents=True)
    records.write(folder / sampling.PLAN, plan)
    try:
        for number in sorted({request.round for request in plan.requests}):
            if not _Round(client, plan, number, folder, generated.replies).run():
                break
    finally:
        records.write(folder / sampling.GENERATED, generated)


def _refusal(request: OutputRequest, rules: Rules) -> str | None:
    if rules.longest is not None and len(request.ids) + request.sampling.max_tokens > rules.longest:
        return f"It takes {rules.longest} tokens in this setup, prompt and max_tokens together."
    lacking = (name for name in request.sampling.changed() if name in rules.unsupported)
    return next((f"It has no {name} in this setup." for name in lacking), None)


def _applies(request: OutputRequest, rules: Rules) -> bool:
    if request.fills_context and not 0 < (rules.context or 0) - len(request.ids) < request.sampling.max_tokens:
        return False
    return not _refusal(request, rules) and not (request.unless and getattr(rules, request.unless))


class _Round:
    def __init__(
        self, client: SamplingClient, plan: OutputPlan, number: int, folder: Path, replies: dict[str, Reply]
    ) -> None:
        self._client, self._folder, self._replies = client, folder, replies
        self._total, self._ended = len(plan.requests), -1
        self._requests = {index: request for index, request in enumerate(plan.requests) if request.round == number}

    def run(self) -> bool:
        """Run the round. Return whether every request ended, so that the engine can take another."""
        steps, idle, since = self._steps(), 0, time.monotonic()
        preempts = any(request.preempted for request in self._requests.values())
        preempt_at = steps + _STEPS_BEFORE_PREEMPTING if preempts else None
        while running := self._send_due():
            if (ended := len(self._replies) - len(running)) > self._ended:
                self._ended = ended
                progress.report("sampling", ended / self._total)
            idle += self._client.poll()
            if (now := self._steps()) > steps:
                steps, idle, since = now, 0, time.monotonic()
            if preempt_at is not None and steps >= preempt_at:
                preempt_at = None
                self._client.preempt()
            if overran := [index for index in running if (self._folder / f"{sampling.OVERRAN}-{index}").exists()]:
                for index in overran:
                    running[index].state = "overran"
                return False
            if idle >= _IDLE_TURNS and time.monotonic() - since > _IDLE_SECONDS:
                for reply in (reply for reply in running.values() if reply.state == "running"):
                    reply.state = "lost"
                return False
        return True

    def _send_due(self) -> dict[int, Reply]:
        """Send each request whose turn has come, and return the replies that are still open."""
        open_names: set[str] = set()
        running: dict[int, Reply] = {}
        for index, request in self._requests.items():
            if request.name not in self._replies and request.follows not in open_names:
                self._replies[request.name] = self._client.send(f"{sampling.ID_PREFIX}{index}", request)
            if (reply := self._replies.get(request.name)) is None or reply.state == "running":
                open_names.add(request.name)
                running |= {index: reply} if reply else {}
        return running

    def _steps(self) -> int:
        return sum(1 for _ in (self._folder / sampling.STEPS).iterdir())
