"""Plan the inputs of a speech recogniser with an encoder and a decoder, such as Whisper.

Every request has one clip, which the encoder reads, and a decoder prompt, whose tokens are the input's ids.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from difftest.checkpoint.folder import CONFIG, read_json
from difftest.engines.hf.audio import extractor_of
from difftest.engines.hf.loading import Frontend
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import Gap, Stage
from difftest.reference.media.audio import Audio, window_of, write_clip
from difftest.trace.paths import ServingPath
from difftest.trace.plan import Plan, PlannedInput, PlanRequest

_GENERATION = "generation_config.json"
_IN_A_BATCH = 3
"""An engine gets two slots, so two of these are encoded in one step, and the third joins a running request."""


def require_usable(request: PlanRequest, processed: list[str]) -> None:
    """Refuse a case that cannot be run on an encoder and a decoder. `processed` are the modalities that are tested."""
    if request.modalities is not None and "audio" not in request.modalities:
        raise BadUsage('This model transcribes audio, and takes no text alone. Add audio to "modalities".')
    if "audio" not in processed:
        raise CouldNotTest("This model transcribes audio, and transformers cannot load its feature extractor.")


def defaults(folder: Path, frontend: Frontend, decode_ids: list[int]) -> list[PlannedInput]:
    """Return the clips for an audio tower, one that fills the encoder's window, and a short one."""
    extractor = extractor_of(frontend.processor)
    full = write_clip(folder / "audio-full.wav", window_of(extractor), extractor.sampling_rate)
    short = write_clip(folder / "audio-short.wav", 0.23, extractor.sampling_rate)
    return [
        *(replace(planned, prompt=None) for planned in Audio().defaults(folder, frontend.processor)),
        PlannedInput(name="audio-full", audio=[full], decode_ids=decode_ids[::-1][:1]),
        PlannedInput(name="audio-short", audio=[short], decode_ids=decode_ids[::-1][:2]),
    ]


def with_decoder_prompt(item: PlannedInput, frontend: Frontend) -> PlannedInput:
    """Return the input with its whole decoder prompt. A prompt without the start token is the text before the clip."""
    if item.messages or item.ids or len(item.audio) != 1 or len(item.media) != 1:
        raise BadUsage(
            f'Input "{item.name}" does not suit this model, which transcribes one clip at a time. '
            'Give each input one file under "audio", and at most a "prompt" beside it.'
        )
    files = (frontend.folder / name for name in (CONFIG, _GENERATION))
    settings = {key: value for file in files if file.is_file() for key, value in read_json(file).items()}
    ids = [settings.get("decoder_start_token_id")]
    if settings.get("is_multilingual"):
        ids += [settings.get("lang_to_id", {}).get("<|en|>"), settings.get("task_to_id", {}).get("transcribe")]
    ids.append(settings.get("no_timestamps_token_id"))
    if "is_multilingual" not in settings:  # before generation_config.json had these keys
        ids = ids[:1] + [token for _, token in settings.get("forced_decoder_ids") or ()]
    if ids[0] is None or frontend.tokenizer is None:
        raise CouldNotTest("The checkpoint has no tokenizer or no decoder_start_token_id, so it has no decoder prompt.")
    start = frontend.tokenizer.convert_ids_to_tokens([token for token in ids if token is not None])
    if not item.prompt or start[0] in item.prompt:
        return replace(item, prompt=item.prompt or "".join(start))
    if (previous := settings.get("prev_sot_token_id")) is None:
        raise BadUsage(f'Input "{item.name}": this model\'s prompt must have its start token, {start[0]}.')
    earlier = frontend.tokenizer.convert_ids_to_tokens(previous)
    return replace(item, prompt=f"{earlier} {item.prompt.strip()}{''.join(start)}")


def arrange(plan: Plan, paths: list[str], more: Callable[[], list[PlannedInput]]) -> None:
    """Run the first input alone and the others in a batch, which is filled up from the inputs that `more` returns."""
    batches = ServingPath.BATCH in paths
    if batches and (lacking := 1 + _IN_A_BATCH - len(plan.inputs)) > 0:
        taken = {planned.name for planned in plan.inputs}
        spare = [replace(planned, derived=True) for planned in more() if planned.name not in taken]
        plan.inputs += spare[-lacking:]
    plan.inputs = [replace(p, round=min(index, 1) if batches else index) for index, p in enumerate(plan.inputs)]
    plan.paths = [ServingPath.BATCH] * batches
    if others := [f'"{path}"' for path in paths if path != ServingPath.BATCH]:
        reason = f"These paths were not exercised, since they need requests of text alone: {', '.join(others)}."
        plan.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=reason))
