"""Reading audio and video files, and the rules for samples, frames and positions."""

from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

from difftest.engines.hf import audio, media, video
from difftest.errors import BadUsage
from difftest.judge import waveforms
from difftest.judge.video import of_sampling
from difftest.reference import positions
from difftest.reference.media.audio import ODD_RATE, write_clip
from difftest.reference.media.video import write_test_video
from difftest.reference.waveforms import PASSBAND, distance
from difftest.trace.plan import PlannedInput
from difftest.trace.video import Frames, Sampled

PROCESSOR = SimpleNamespace(feature_extractor=SimpleNamespace(sampling_rate=16_000), video_processor=None)


def test_a_resampler_without_a_filter_or_a_channel_is_beyond_the_limit(tmp_path):
    path = write_clip(tmp_path / "a.wav", 1.0, ODD_RATE, channels=2)
    right, samples = audio.read(path, 16_000), soundfile.read(path)[0]
    aliased = np.interp(np.arange(16_000) * ODD_RATE / 16_000, np.arange(ODD_RATE), samples.mean(1))
    soundfile.write(tmp_path / "left.flac", samples[:, 0], ODD_RATE)
    soundfile.write(tmp_path / "both.flac", samples, ODD_RATE)
    left, both = (audio.read(str(tmp_path / f"{name}.flac"), 16_000) for name in ("left", "both"))

    assert [distance(clip, right, PASSBAND) > waveforms.RESAMPLED for clip in (both, aliased, left)] == [0, 1, 1]


@pytest.mark.parametrize(("key", "problem"), [("audio", "as an audio clip"), ("videos", "as a video")])
def test_a_file_that_is_no_media_is_named(tmp_path, key, problem):
    (path := tmp_path / "a.bin").write_text("Not media")

    with pytest.raises(BadUsage, match=f'Input "a": .*a.bin cannot be read {problem}'):
        media.load(media.with_frames(PlannedInput(name="a", **{key: [str(path)]}), PROCESSOR), PROCESSOR)


def test_a_videos_rate_and_frames_are_read(tmp_path):
    path = str(write_test_video(tmp_path / "a.mp4", 64, 32, 7, Fraction(37, 10)))

    found = video.sample(path, PROCESSOR).reference

    assert (found.total, found.fps) == (7, pytest.approx(3.7))
    assert video.decode(path, [6, 0]).shape == (2, 32, 64, 3)


@pytest.mark.parametrize(
    ("fps", "indices", "prescribed", "found"),
    [
        (4, [0, 4, 8, 11], True, []),
        (8, [0, 4, 8, 11], True, [("frame-rate", "error")]),
        (4, [0, 3, 7, 11], True, [("frames", "warning")]),
        (4, [0, 11], True, [("frames", "error")]),
        (4, [0, 11], False, [("frames", "warning")]),
        (4, [0, 1, 2, 3], False, [("frames", "error")]),
        (4, [0, 1], False, [("frames", "error")]),
        (4, [0, 1, 2, 4, 5, 7], False, [("frames", "error")]),
        (4, [0, 3, 6, 9], True, [("frames", "warning")]),
    ],
)
def test_other_frames_are_an_error_if_the_rate_is_prescribed_or_they_are_uneven(fps, indices, prescribed, found):
    ours, theirs = Frames(total=12, fps=4, indices=[0, 4, 8, 11]), Frames(total=12, fps=fps, indices=indices)

    findings = of_sampling(Sampled(reference=ours, engine=theirs, prescribed=prescribed))

    assert [(finding.code, finding.severity) for finding in findings] == found


@pytest.mark.parametrize(("after", "overlaps"), [(10, 9), (11, None)])
def test_only_text_that_starts_just_after_the_video_is_excused(after, overlaps):
    def placed(text):
        return torch.tensor([[0, 0, 0], [1, 1, 1], [9, 1, 1], [text] * 3])

    found = positions.difference(placed(after), placed(2), torch.tensor([True, False, False, True]))

    assert (found.first, found.overlaps) == (3, overlaps)
