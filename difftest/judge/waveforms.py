"""Judge the samples that an engine decoded from an input's audio files."""

from __future__ import annotations

from difftest.findings import Code, Finding, Gap, Stage
from difftest.judge.evidence import Evidence, Outcome
from difftest.trace.replay import Waveform

DECODED, RESAMPLED = 1e-3, 2e-2
"""The largest relative error of a lossless file at the model's rate, and of any other."""


def judge(evidence: Evidence) -> Outcome:
    outcome = Outcome()
    for clip in evidence.replay.waveforms:
        if clip.error is None:
            if _may_differ(clip):
                outcome.gaps.append(_gap(clip, "the engine's samples could not be read, and decoders may differ on it"))
            continue
        if clip.error <= limit(clip):
            outcome.compared += 1
            outcome.notes += ["The engine mixes stereo at equal power, 3 dB above the mean."] * clip.equal_power
        elif clip.channels > 2:
            outcome.gaps.append(_gap(clip, f"{clip.channels} channels can be mixed down in more than one right way"))
        else:
            outcome.compared += 1
            outcome.findings += [] if outcome.findings else [_finding(clip, clip.error)]
    return outcome


def limit(clip: Waveform) -> float:
    return RESAMPLED if clip.resampled_from or clip.lossy else DECODED


def unjudged(evidence: Evidence) -> set[str]:
    """Return the inputs whose features cannot be compared, because the two sides may have had different samples."""
    return {clip.input for clip in evidence.replay.waveforms if clip.error is None and _may_differ(clip)}


def _may_differ(clip: Waveform) -> bool:
    return bool(clip.resampled_from) or clip.lossy or clip.channels > 1


def _gap(clip: Waveform, why: str) -> Gap:
    what = "decoding and features" if clip.error is None else "samples"
    return Gap(stage=Stage.PROCESSOR, reason=f'The {what} of input "{clip.input}" were not compared: {why}.')


def _finding(clip: Waveform, error: float) -> Finding:
    steps = ["mixed down to mono"] * (clip.channels > 1)
    steps += [f"resampled from {rate} Hz to {clip.rate} Hz" for rate in clip.resampled_from]
    lines = [
        f'The engine decodes the audio of input "{clip.input}" into different samples.',
        f"They are {error:.1%} off, where decoders and resamplers differ by at most {limit(clip):.1%}.",
    ]
    if clip.engine_samples != clip.reference_samples:
        lines.append(f"It has {clip.engine_samples} samples, and the reference {clip.reference_samples}.")
    lines += [f"The file must be {' and '.join(steps)}."] if steps else []
    return Finding(
        code=Code.WAVEFORM, at_fault="engine", stage=Stage.PROCESSOR, input=clip.input, message="\n".join(lines)
    )
