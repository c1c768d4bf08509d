"""vLLM's speculative decoding: its arguments, the shape of a verify step, and the hook that scripts the drafts."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from difftest.errors import CouldNotTest
from difftest.observe.wrapping import private_api, wrap
from difftest.trace.capture import Launch
from difftest.trace.speculation import chain

if TYPE_CHECKING:
    from difftest.observe.probe import Probe
    from difftest.observe.sampler import SamplerTap

_CONFIG = "speculative_config"
_SHORT_FLAGS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_METHODS = {"ngram": "ngram", "draft": "draft_model", "eagle": "eagle", "eagle3": "eagle3", "mtp": "mtp"}


def with_speculation(arguments: dict[str, Any], launch: Launch) -> dict[str, Any]:
    """Return `arguments` with one `speculative_config`, in which the case's `args` override its key."""
    given, wanted = arguments.get(_CONFIG) or {}, launch.speculation
    flags = {key: arguments[flag] for flag, key in _SHORT_FLAGS.items() if arguments.get(flag)}
    if wanted is None or not (wanted.from_key or given or flags):
        return arguments
    config: dict[str, Any] = {"model": wanted.model} if wanted.model else {}
    if wanted.from_key:
        config |= {"method": _METHODS[wanted.method], "num_speculative_tokens": wanted.tokens}
    config |= (json.loads(given) if isinstance(given, str) else given) | flags
    return {name: value for name, value in arguments.items() if name not in _SHORT_FLAGS} | {_CONFIG: config}


def tree_of(batch: Any, index: int) -> list[int] | None:
    """Return the tree of the batch's request `index`, or None if it has no drafts. vLLM's drafts are a chain."""
    counts = getattr(batch, "num_draft_tokens_per_req", None)
    if counts is None or not counts[index]:
        return None
    rows = int(batch.query_start_loc_np[index + 1] - batch.query_start_loc_np[index])
    if rows != counts[index] + 1:
        raise ValueError("a request has drafts behind several other tokens")
    return chain(rows)


class ScriptedDrafts:
    """The hook that replaces what the speculator proposes."""

    def __init__(self, probe: Probe, runner: Any, sampler: SamplerTap) -> None:
        from difftest.observe.drafts import DraftScript

        config, speculator = runner.speculative_config, runner.speculator
        if config.method not in (*_METHODS.values(), "ngram_gpu"):
            raise CouldNotTest(f'difftest cannot judge speculative decoding by "{config.method}".')
        weighs = getattr(speculator, "draft_logits", None) is not None
        self._script = DraftScript(probe, sampler, weighs_drafts=weighs)
        self._sampler, self._tokens = sampler, config.num_speculative_tokens
        self._on_cpu, self._has_model = runner.device.type == "cpu", hasattr(speculator, "model")
        wrap(speculator, "propose", self._propose)

    def _propose(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        batch = args[0] if args else kwargs["input_batch"]
        requests = [request.partition("-")[0] for request in batch.req_ids]
        covered = [index for index, request in enumerate(requests) if self._script.covers(request)]
        if not covered:
            return original(*args, **kwargs)
        with private_api("the drafts", "vllm"):  # no argument supplies drafts
            sampled, rejected = (counts.tolist() for counts in args[5:7])
            ends = batch.seq_lens.tolist()
        # On a CPU the drafter's kernels are interpreted. One with a cache of its own still runs beside the model.
        idle = not self._has_model or not self._sampler.needs_model(batch.req_ids)
        if self._on_cpu and idle and len(covered) == len(requests):
            drafts = batch.idx_mapping.new_zeros(len(requests), self._tokens).long()
        else:
            drafts = original(*args, **kwargs).clone()
        tree = chain(drafts.shape[1] + 1)
        for index in (index for index in covered if sampled[index]):
            drafts[index] = drafts.new_tensor(self._script.drafts(requests[index], ends[index] - rejected[index], tree))
        return drafts
