"""The stages that try variations: choose them, and shrink, place and report each hit."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from difftest.checkpoint.keys import Config, merged
from difftest.findings import CRASH_CODES, Code, Verdict
from difftest.hunt import comparison, defaults, triage
from difftest.hunt.comparison import Base, Gap
from difftest.hunt.ledger import Result
from difftest.hunt.pair import UNCHANGED, UNPLACED, Pair, fewest_requests, requests_for, without_paths
from difftest.hunt.trials import ReferenceFailed, Reply, Requests
from difftest.hunt.work import HuntStage
from difftest.trace.hunt import Sample, Variation

_PAIRS = 8
"""The number of pairs of variations that are tried for each architecture."""
_SECTIONS = ("text_config", "vision_config")
_RESTATED = "original_max_position_embeddings"
"""A key that only repeats a rotary parameter. Without it, the config would contradict itself."""
_YARN = "rope scaling/yarn"


def combined(first: Variation, second: Variation) -> Variation:
    return Variation(
        name=f"{first.name} + {second.name}",
        cause=f"{first.cause} + {second.cause}",
        config=merged(first.config, second.config),
        args=first.args | second.args,
        only_for_engines=first.only_for_engines and second.only_for_engines,
        crash_cause=first.crash_cause,
    )


def with_fewer_keys(config: Config) -> Iterator[Config]:
    """Yield `config` without each of its keys in turn. A sub-config's keys count one by one."""
    for key, value in config.items():
        if key in _SECTIONS:
            yield from (config | {key: fewer} for fewer in with_fewer_keys(value) if fewer)
        if len(config) > 1 and key != _RESTATED:
            yield {other: kept for other, kept in config.items() if other != key}


class Search:
    """The variations of one pair."""

    def __init__(self, pair: Pair, variations: Sequence[Variation]) -> None:
        self._pair, self._row, self._variations = pair, pair.row, variations
        self._base: Base | None = None

    def due(self, stage: HuntStage) -> list[Variation]:
        """Return the variations of a stage, including those that were tried."""
        if stage is HuntStage.ARGUMENTS:
            return defaults.arguments_of(self._pair)
        if stage is HuntStage.PAIRS:
            clean = [v for v in self._variations if v.first and self._row.result_of(v.name) == "match"]
            pairs = [combined(a, b) for a, b in itertools.combinations(clean, 2) if not _overlap(a.config, b.config)]
            return random.Random(self._pair.work.seed).sample(pairs, min(_PAIRS, len(pairs)))
        return [variation for variation in self._variations if self._stage_of(variation) is stage]

    def _stage_of(self, variation: Variation) -> HuntStage:
        if not variation.first:
            return HuntStage.MORE_VALUES
        # The reads of a window, of tying and of a tower's keys are not recorded apart, so they count as unread.
        unrecorded = variation.cause in ("sliding_window", "tie_word_embeddings") or "vision_config" in variation.config
        return HuntStage.UNREAD_KEYS if unrecorded or variation.key in self._row.unread else HuntStage.READ_KEYS

    def try_out(self, variation: Variation) -> None:
        """Try a variation and record its result, unless it was tried or an earlier result makes it pointless."""
        if self._row.result_of(variation.name) is None and not self._is_masked(variation):
            try:
                self._row.record(variation.name, self._result(variation))
            except ReferenceFailed:
                self._row.record(variation.name, "untested")

    def _is_masked(self, variation: Variation) -> bool:
        """Return whether its cause already had a hit, or is a special case of one that had."""
        same = [self._row.result_of(other.name) for other in self._variations if other.cause == variation.cause]
        if variation.cause in self._row.known or {"silent", "loud"} & set(same):
            return True
        # Some models get every type of rotary scaling wrong but YaRN, which their published checkpoints use.
        return variation.cause != _YARN and self._has_general_hit(variation)

    def _has_general_hit(self, variation: Variation) -> bool:
        """Return whether the nearest more general variation that was tried had a hit."""
        general, result = variation.name, None  # in a sub-config, only the name has the prefix that results have
        while result is None and (general := general.rpartition("/")[0]):
            result = self._row.result_of(general)
        return result in ("silent", "loud")

    def _result(self, variation: Variation) -> Result:
        if (sample := self._effective(variation)) is None:
            return "inert"
        reply = self._pair.ask(variation, sample)
        if (crash := reply.crash) is not None:
            if triage.is_ours(crash):
                return "untested"
            if not triage.is_refusal(crash):
                return self._place_crash(variation, reply)
            for suggested in () if variation.args else defaults.suggested_arguments(self._pair, crash):
                self.try_out(replace(combined(variation, suggested), cause=variation.cause))
            self._row.refusals.setdefault(variation.cause, without_paths(triage.described(crash), sample))
            return "refused"
        if (base := self._base_answers()) is None:
            return "untested"
        if (gap := base.new_gap(reply.answers, sample.answers)) is not None:
            return self._place(variation, reply, gap)
        return "masked" if Base(sample.answers, reply.answers, base.dtype).own_gap() else "match"

    def _effective(self, variation: Variation) -> Sample | None:
        """Return the variation's sample, unless transformers rejects it or gives the same output as without it."""
        base, sample = self._pair.sample(UNCHANGED), self._pair.sample(variation)
        if isinstance(base, str) or isinstance(sample, str):
            return None
        effect = comparison.largest(sample.answers, base.answers)
        return sample if variation.only_for_engines or effect > comparison.LEAST_EFFECT else None

    def _base_answers(self) -> Base | None:
        if self._base is None and isinstance(sample := self._pair.sample(UNCHANGED), Sample):
            reply = self._pair.ask(UNCHANGED, sample)
            self._base = None if reply.crash else Base(sample.answers, reply.answers, self._row.dtype or "")
        return self._base

    def _place(self, variation: Variation, reply: Reply, gap: Gap) -> Result:
        """Find where a silent hit arises, and report it."""
        if self._has_general_hit(variation):
            return "silent"
        if any(self._pair.recognises(source, variation, silent=True) for source in triage.candidates(reply)):
            return "silent"
        variation, sample = self._shrunk(variation, None)
        for requests in (fewest_requests(gap), Requests()):
            judged = self._pair.judge(variation, sample, requests)
            new = [fault for fault in triage.faults(judged) if triage.signature(fault) not in self._row.known]
            # Beside a large fault, harmless differences in its module are errors too. A skipped tensor is not harmless.
            new.sort(key=lambda fault: fault.code != Code.SKIPPED_TENSOR)
            if fault := next((fault for fault in new if fault.input and fault.code not in CRASH_CODES), None):
                source = triage.source_of(fault, judged, variation.cause)
                self._pair.report(variation, sample, requests, fault, source, gap)
                return "silent"
        # In 16 bits, or beside another fault, a gap that the hooks do not explain may be rounding or that fault.
        is_sure = self._row.dtype == "float32" and self._base is not None and self._base.own_gap() is None
        if not is_sure or judged.result.verdict is not Verdict.MATCH:
            return "untested"
        self._pair.report(variation, sample, Requests(), UNPLACED, reply.model_file or "", gap)
        return "silent"

    def _place_crash(self, variation: Variation, reply: Reply) -> Result:
        assert reply.crash is not None
        if not variation.config:
            return "refused"  # an argument that does not suit a model is no bug of that model
        if self._has_general_hit(variation):
            return "loud"
        variation = replace(variation, cause=variation.crash_cause or variation.cause)
        source = triage.crash_source(reply, variation.cause)
        if self._pair.recognises(source, variation, silent=False):
            return "loud"
        variation, sample = self._shrunk(variation, reply.crash.frame)
        requests = requests_for(reply.crash)
        findings = self._pair.judge(variation, sample, requests).result.findings
        if (crash := next((found for found in findings if found.code in CRASH_CODES), None)) is None:
            return "untested"
        self._pair.report(variation, sample, requests, crash, source, None)
        return "loud"

    def _shrunk(self, variation: Variation, frame: str | None) -> tuple[Variation, Sample]:
        """Drop keys for as long as the hit remains: a crash in `frame`, or else a gap."""
        for config in with_fewer_keys(variation.config):
            smaller = replace(variation, config=config)
            if (sample := self._effective(smaller)) is not None:
                reply = self._pair.ask(smaller, sample)
                if reply.crash is not None:
                    remains = frame is not None and reply.crash.frame == frame
                else:
                    remains = frame is None and bool(self._base and self._base.new_gap(reply.answers, sample.answers))
                if remains:
                    return self._shrunk(smaller, frame)
        built = self._pair.sample(variation)
        assert isinstance(built, Sample)
        return variation, built


def _overlap(first: Config, second: Config) -> bool:
    return any(key not in _SECTIONS or _overlap(first[key], second[key]) for key in first.keys() & second.keys())
