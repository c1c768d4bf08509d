"""``python -m benchmarks.standalone``: check the stand-alone script on known divergences and on clean models.

For each divergence, bisect's search writes the script, and runs it in a new process of the engine's environment, where
it must show the finding. On a clean model it must print agreement.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from difftest.bisect import issue
from difftest.bisect.journal import Journal
from difftest.bisect.search import Search
from difftest.bisect.standalone import offer, script, trial
from difftest.case import Overrides, load_case
from difftest.runner import Runner

CASES = Path(__file__).parents[1] / "cases"
KNOWN = (
    "vllm:qwen3-layer-types",
    "sglang:mistral-window",
    "vllm:qwen3-attention-bias",
    "vllm:gpt2-unscaled",
    "vllm:cohere-gelu",
    "vllm:cohere-untied",
    "vllm:deepseek-rope-halves",
    "vllm:gemma2-untied",
    "sglang:llama-yarn-attention-factor",
    "sglang:llama-mlp-bias",
    "sglang:gptj-head-bias",
    "sglang:olmo-grouped-queries",
)
CLEAN = ("vllm:qwen3", "sglang:llama")
Row = tuple[str, bool, str]


def known(runner: Runner, name: str, folder: Path) -> Row:
    engine, _, stem = name.partition(":")
    case = load_case(CASES / "known" / f"{stem}.yaml", Overrides(engines=[engine], effort="quick"))
    (setup,), dtype = case.candidates, case.dtypes[0]
    answer = Search(runner, case, dtype, Journal(folder, lambda value: value, lambda probe: None)).over_layers(setup)
    if answer.case is None:
        return name, False, "bisect found no divergence"
    finding = issue.finding_to_show(answer)
    try:
        cpu_route = offer.machine(runner, setup, case.name).cpu_route
        offered = offer.offer(
            runner, answer.case, dtype, finding, folder, cpu_route=cpu_route, redact=lambda text: text
        )
    except offer.NoScript as reason:
        return name, False, str(reason)
    return name, True, offered.output[-1]


def clean(runner: Runner, name: str, folder: Path) -> Row:
    engine, _, stem = name.partition(":")
    case = load_case(CASES / "families" / f"{stem}.yaml", Overrides(engines=[engine], effort="quick"))
    (setup,), reference = case.candidates, runner.reference(case, case.dtypes[0])
    planned = max((item for item in reference.plan.inputs if not item.derived), key=lambda item: len(item.ids))
    written = script.write(folder, reference, setup, planned, cpu_route=offer.machine(runner, setup, stem).cpu_route)
    reference.release_gpu()
    ran = trial.run(written, runner.resources, setup, folder / "script.log", case.timeout)
    summary = ran.result[-1] if ran.result else f"{ran.outcome}: see {folder / 'script.log'}"
    return f"{name}, clean, {reference.dtype}", ran.outcome == "matched", summary


def rows(names: list[str], work: Path) -> Iterator[Row]:
    with Runner(work) as runner:
        for name in names:
            (folder := work / name.replace(":", "-")).mkdir()
            yield (clean if name in CLEAN else known)(runner, name, folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.standalone", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ENGINE:CASE", help="cases of cases/known; by default twelve")
    parser.add_argument("--out", type=Path, default=Path("reports"), help="parent folder for the scripts and logs")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    work, failed = Path(tempfile.mkdtemp(prefix="standalone-", dir=options.out)).absolute(), False
    print(f"Writing to {work}\n\n| Case | As expected | The script's last line |\n|---|---|---|")
    for name, met, line in rows(list(dict.fromkeys(options.names or (*KNOWN, *CLEAN))), work):
        print(f"| {name} | {'yes' if met else 'NO'} | {line[:160]} |", flush=True)
        failed |= not met
    sys.exit(failed)


if __name__ == "__main__":
    main()
