"""Report prefix-cache hits on tokens or images that no earlier request had."""

from difftest.findings import Code, Finding, Stage
from difftest.judge import lora_inputs
from difftest.judge.evidence import Evidence, Outcome


def judge(evidence: Evidence) -> Outcome:
    outcome = Outcome()
    for name, length in [*evidence.replay.wrong_hits.items()][:1]:
        what = "tokens and images" if evidence.input(name).media else "tokens"
        if evidence.plan.adapters:
            what += f" and was also for {lora_inputs.named(evidence.input(name).adapter)}"
        message = (
            "The prefix cache gave a request the cache of another prompt.\n"
            f'Input "{name}": the engine skipped its first {length} tokens, but no earlier request began with '
            f"the same {what}."
        )
        finding = Finding(
            code=Code.WRONG_PREFIX_HIT,
            at_fault="engine",
            stage=Stage.CACHE,
            phase="prefill",
            input=name,
            position=0,
            message=message,
            quotes_input=True,
        )
        outcome.timed.append((evidence.moment(name, 0, -1, 0, cache=True), finding))
    return outcome
