"""SGLang's speculative decoding: its arguments, the shape of a verify step, and the hooks that script the drafts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from difftest.errors import CouldNotTest
from difftest.observe.wrapping import private_api, wrap
from difftest.trace.capture import Launch
from difftest.trace.speculation import chain, path_to

if TYPE_CHECKING:
    from difftest.observe.probe import Probe
    from difftest.observe.sampler import SamplerTap

_ALGORITHMS = {"ngram": "NGRAM", "draft": "STANDALONE", "eagle": "EAGLE", "eagle3": "EAGLE3", "mtp": "NEXTN"}


def with_speculation(arguments: dict[str, Any], launch: Launch) -> dict[str, Any]:
    """Return `arguments` with those of the launch's speculation, which the case's `args` override."""
    wanted = launch.speculation
    if wanted is None or not (wanted.from_key or arguments.get("speculative_algorithm")):
        return arguments
    own: dict[str, Any] = {"speculative_draft_model_path": wanted.model} if wanted.model else {}
    if wanted.from_key:
        own |= {"speculative_algorithm": _ALGORITHMS[wanted.method], "speculative_num_draft_tokens": wanted.rows}
    if wanted.from_key and wanted.method != "ngram":
        own |= {"speculative_num_steps": wanted.tokens, "speculative_eagle_topk": 1}
    return arguments | {name: value for name, value in own.items() if arguments.get(name) is None}


def trees_of(verify: Any) -> list[list[int]]:
    """Return each request's tree, from the links that the verifier follows. The mask and positions are under test."""
    trees = []
    for children, siblings in zip(
        verify.retrieve_next_token.tolist(), verify.retrieve_next_sibling.tolist(), strict=True
    ):
        parents = [-1] + [0] * (len(children) - 1)
        for row, child in enumerate(children):
            while child > row:
                parents[child], child = row, siblings[child] if siblings[child] > child else -1
        trees.append(parents)
    return trees


class ScriptedDrafts:
    """The hooks that replace the drafts before they are verified."""

    def __init__(self, probe: Probe, runner: Any, sampler: SamplerTap) -> None:
        from sglang.srt.runtime_context import get_spec
        from sglang.srt.sampling.sampling_pipeline import SamplingPipeline

        from difftest.observe.drafts import DraftScript

        settings = get_spec()
        if (algorithm := settings.speculative_algorithm) not in _ALGORITHMS.values():
            raise CouldNotTest(f'difftest cannot judge speculative decoding by "{algorithm}".')
        self._script = DraftScript(probe, sampler, weighs_drafts=settings.speculative_use_rejection_sampling)
        self._branches = settings.speculative_eagle_topk > 1
        if runner.spec_algorithm.is_ngram():
            from sglang.srt.speculative.ngram_worker import NGRAMWorker

            wrap(NGRAMWorker, "_prepare_draft_tokens", self._from_corpus)
        else:
            wrap(SamplingPipeline, "bind_verify", self._from_model)

    def _covered(self, batch: Any) -> list[tuple[int, str, int]]:
        """Return the index, id and position of each request of the batch whose drafts are replaced."""
        requests = enumerate(zip(batch.reqs, batch.seq_lens.tolist(), strict=False))
        return [(index, request.rid, at) for index, (request, at) in requests if self._script.covers(request.rid)]

    def _from_model(self, original: Any, pipeline: Any, batch: Any, rows: Any) -> Any:
        """Replace the tokens of the drafter's tree, and keep its shape."""
        with private_api("the drafts", "sglang"):  # no argument supplies drafts
            if covered := self._covered(batch):
                trees, tokens = trees_of(batch.spec_info), batch.spec_info.draft_token.view(len(batch.reqs), -1)
            for index, request, position in covered:
                tokens[index, 1:] = tokens.new_tensor(self._script.drafts(request, position, trees[index]))
        return original(pipeline, batch, rows)

    def _from_corpus(self, original: Any, worker: Any, batch: Any) -> Any:
        """Replace the shape too, since the corpus gives a flat tree for tokens that it has never seen."""
        found = original(worker, batch)
        with private_api("the drafts", "sglang"):
            width = worker.draft_token_num
            tokens, masks = found[0].reshape(-1, width).copy(), found[1].reshape(-1, width, width).copy()
            for index, request, position in self._covered(batch):
                tree = chain(width)
                if self._branches and width > 3 and self._script.wants_branch(request, position):
                    tree[2] = 0  # row 1 is a dead end, so the accepted rows must be moved in the cache
                tokens[index, 1:], masks[index] = self._script.drafts(request, position, tree), 0
                for row in range(width):
                    masks[index, row, path_to(tree, row)] = 1
        return tokens.reshape(found[0].shape), masks.reshape(found[1].shape)
