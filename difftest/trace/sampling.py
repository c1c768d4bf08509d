"""The records of the output stage: its requests, the engine's replies, and what the comparison found.

output/plan.json                 the requests that the engine was sent
output/steps/STEP.safetensors    what its sampler was given in each step
output/overran-N                 the name of a request that kept generating, written by the sampler's hook
output/generated.json            its rules and its replies
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from difftest.findings import Gap
from difftest.trace.effort import Effort
from difftest.trace.speculation import Acceptance

FOLDER, PLAN, STEPS, GENERATED, OVERRAN = "output", "plan.json", "steps", "generated.json", "overran"
ID_PREFIX = "difftest_output_"
"""Request `n` of the plan has this prefix and ``n`` in its id. An engine may add to either end, for each sample."""


@dataclass(kw_only=True)
class Sampling:
    """Sampling parameters, under vLLM's names. Each default turns its feature off."""

    n: int = 1
    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[str, float] = field(default_factory=dict)
    allowed_token_ids: list[int] = field(default_factory=list)
    bad_words: list[str] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    logprob_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: int | None = None

    def changed(self) -> dict[str, object]:
        """Return the parameters that differ from the defaults."""
        defaults = vars(Sampling())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}


@dataclass(kw_only=True)
class Level:
    tokens: list[int]
    logit: float


@dataclass(kw_only=True)
class Steering:
    """Logits that the sampler is given in place of the model's: normal noise, with some tokens set to chosen values."""

    seed: int = 0
    mean: float = -30.0
    spread: float = 1.0
    steps: list[list[Level]] = field(default_factory=list)
    """The values for each output token. The list repeats."""


@dataclass(kw_only=True)
class OutputRequest:
    name: str
    ids: list[int]
    sampling: Sampling
    steering: Steering | None = None
    stream: Literal["delta", "cumulative"] | None = None
    round: int = 0
    """A round's requests are sent together, and finish before the next round starts."""
    follows: str | None = None
    """The request after whose end this one is sent, so that it takes over a used slot while others decode."""
    twin: str | None = None
    """The request with the same seed, parameters and logits, which must give the same tokens."""
    preempted: bool = False
    """Whether the engine is told to preempt its running requests while this one decodes."""
    fills_context: bool = False
    """Whether the engine's context length should end the request."""
    chunk: int | None = None
    """The most tokens of a prompt in one step, from this request on, if `Rules.sets_chunk`."""
    unless: Literal["shows_distribution", "sets_chunk"] | None = None
    """The field of `Rules` that makes this costly request needless, since a cheap one then checks the same."""
    bad_word_ids: list[list[int]] = field(default_factory=list)
    effort: Effort = "standard"
    """The least effort that sends it. That is ``quick`` for the case's inputs, and for requests with `drafts`."""
    drafts: list[int] | None = None
    """For a test of speculation, the draft of each output token. The list repeats. If empty, the drafter proposes."""

    @property
    def given(self) -> bool:
        return self.effort == "quick" and self.drafts is None


@dataclass(kw_only=True)
class OutputPlan:
    requests: list[OutputRequest]
    end_tokens: list[int] = field(default_factory=list)
    """The ids that end generation according to generation_config.json, or config.json if there is none."""
    special_tokens: list[int] = field(default_factory=list)
    """The ids that steered noise keeps out of reach: a model may not accept an image token in decode."""
    gaps: list[Gap] = field(default_factory=list)


@dataclass(kw_only=True)
class Rules:
    """What a started engine says its parameters mean, where engines differ. The defaults are vLLM's."""

    order: list[str] = field(default_factory=lambda: ["bias", "repetition", "counts"])
    """The order of the logit bias, the repetition penalty, and the frequency and presence penalties."""
    penalises_prompt: bool = True
    """Whether the repetition penalty applies to the prompt's tokens too."""
    renormalises: bool = True
    """Whether top-p is a share of what min-p and top-k have left, and not of the whole distribution."""
    top_p_resolution: float = 2**-18
    """How close two probabilities must be for top-p to take them for a tie, as a share of the largest one.

    vLLM's kernel finds the cut by halving the range of probabilities at most 18 times.
    """
    logprobs: Literal["raw", "penalised", "tempered", "filtered"] | None = "raw"
    """The last step that returned log-probabilities include. None if the engine is set to return something else."""
    end_tokens: list[int] = field(default_factory=list)
    """The ids that the engine stops at besides the checkpoint's, such as its tokenizer's end token."""
    unnamed_end_token: int | None = None
    """The end token for which the engine gives no stop reason."""
    reads_end_tokens: bool = True
    """Whether the engine takes its end tokens from the checkpoint. Its arguments can replace them."""
    ignores_stop_tokens: bool = False
    """Whether `ignore_eos` also turns off `stop_token_ids`."""
    delays_stop_strings: bool = True
    """Whether `min_tokens` also holds back stop strings."""
    earliest_stop_string: bool = True
    """Of the stop strings that one token completes, whether the one that ends first wins, or the first listed."""
    context: int | None = None
    """The length, with the prompt, at which a request ends. None if difftest cannot tell."""
    longest: int | None = None
    """The length beyond which the engine may lower a request's `max_tokens`."""
    masked_tokens: list[int] = field(default_factory=list)
    streams_each_token: bool = True
    has_text: bool = True
    shows_distribution: bool = False
    """Whether the logits of the final draw are recorded too, after penalties, temperature and filters."""
    sets_chunk: bool = False
    unsupported: list[str] = field(default_factory=list)
    """The fields of `Sampling` that the engine lacks."""
    keeps_seeds: bool = True
    gaps: list[str] = field(default_factory=list)
    """Why the engine's setup keeps a usual check from being made."""


@dataclass(kw_only=True)
class Logprob:
    token: int
    value: float
    rank: int | None = None
    text: str | None = None


@dataclass(kw_only=True)
class Chunk:
    """A streamed completion so far."""

    text: str
    tokens: int
    finished: bool


@dataclass(kw_only=True)
class Completion:
    """One sample of a request, with its streamed parts joined."""

    id: str
    """The id under which the sampler's hook sees it."""
    index: int = 0
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    logprobs: list[list[Logprob]] | None = None
    """For each token: its own entry, and those of the most likely and the listed tokens."""
    cumulative_logprob: float | None = None
    counted: int | None = None
    """The number of output tokens that the engine reports."""
    chunks: list[Chunk] = field(default_factory=list)


@dataclass(kw_only=True)
class Reply:
    completions: list[Completion] = field(default_factory=list)
    prompt_tokens: int | None = None
    prompt_logprobs: list[list[Logprob]] | None = None
    """For each token of the prompt. The first has no entries."""
    state: Literal["running", "finished", "refused", "overran", "lost"] = "running"
    refusal: str | None = None


@dataclass(kw_only=True)
class Generated:
    rules: Rules
    replies: dict[str, Reply] = field(default_factory=dict)


@dataclass(kw_only=True)
class SampledRow:
    """One request's part in one step. In a verify step, each draft adds a row that has the path to it."""

    id: str
    start: int
    ids: list[int]
    """The ids that the model was fed, from position `start`."""
    drafts: int = 0
    """How many of them, at the end, are drafts."""


@dataclass(kw_only=True)
class SampledStep:
    """The metadata of a step's file.

    Row `i` may have the tensors ``logits/i`` and ``recomputed/i`` (unless it was steered) and ``drawn/i``, all
    [vocabulary], and ``prompt/i`` [rows, vocabulary] with ``positions/i`` [rows].
    """

    rows: list[SampledRow]
    dtype: str
    width: int


@dataclass(kw_only=True)
class WrongOutput:
    """The first thing of one kind that is wrong with a reply."""

    code: str
    request: str
    effort: Effort = "standard"
    message: str


@dataclass(kw_only=True)
class Outputs:
    """The output stage's evidence."""

    requests: int = 0
    """The number of requests whose replies were compared."""
    tokens: int = 0
    wrong: list[WrongOutput] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    """The case's inputs that give `sampling` and were not compared."""
    failure: str | None = None
    """Why the replies could not be compared."""
    verify_steps: int = 0
    acceptance: Acceptance | None = None
