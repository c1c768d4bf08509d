"""An input's ``sampling`` key. Its names are vLLM's, and its ranges are those that every engine takes."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from difftest.case.values import Amount, Natural, Number, OneOrMany, Positive, Share, Text
from difftest.case.wording import unknown

_Penalty = Annotated[Number, Field(ge=-2, le=2)]
_Logprobs = Annotated[Natural, Field(le=20)]


def _minus_one_is_off(value: Any) -> Any:
    return 0 if value == -1 else value


class Sampling(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    n: Annotated[Positive, Field(le=256)] = 1
    max_tokens: Annotated[Positive, Field(le=4096)] = 16
    min_tokens: Natural = 0
    temperature: Annotated[Amount, Field(le=2)] = 1.0
    top_k: Annotated[Natural, BeforeValidator(_minus_one_is_off)] = 0
    top_p: Annotated[Share, Field(gt=0)] = 1.0
    min_p: Share = 0.0
    seed: Natural | None = None
    repetition_penalty: Annotated[Amount, Field(gt=0, le=2)] = 1.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    logit_bias: dict[Natural, Annotated[Number, Field(ge=-100, le=100)]] = Field(default_factory=dict, max_length=1024)
    stop: Annotated[tuple[Text, ...], OneOrMany] = ()
    stop_token_ids: Annotated[tuple[Natural, ...], OneOrMany] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: _Logprobs | None = None
    prompt_logprobs: _Logprobs | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        for key in (key for key in value if key not in cls.model_fields):
            raise ValueError(unknown("key", str(key), cls.model_fields))
        return {key: item for key, item in value.items() if item is not None}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f'"min_tokens" is above "max_tokens", which is {self.max_tokens}. Raise "max_tokens".')
        if 0 < self.temperature < 0.01:
            raise ValueError('engines differ on a "temperature" between 0 and 0.01. Use 0 for greedy sampling.')
        if self.temperature == 0 and self.n > 1:
            raise ValueError('greedy sampling gives one sample. Remove "n", or raise "temperature".')
        return self
