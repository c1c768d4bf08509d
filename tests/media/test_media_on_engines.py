"""Faults in audio and video, on the real engines. cases/ has the clean models, and the engines' own bugs."""

import pytest

from tests.support.planting import causes, planting

pytestmark = pytest.mark.xdist_group("media")


def test_a_wrong_mel_filter_bank_and_a_fault_in_the_encoder_are_each_placed(run, engine):
    patch = planting("audio.encoder_attention_halved", before_start=["audio.mel_filters_htk()"])

    result = run("whisper", engine, patch=patch, paths=[], decode_steps=1)

    assert causes(result) == {("audio-features", None), ("output", "model.encoder.layers.1.self_attn")}
    assert "mel_filters" in result.first_divergence.message


def test_a_wrong_frame_rate_is_named(run):
    patch = planting(before_start=["video.frame_rate_doubled()"])

    result = run("qwen2_5_vl", "vllm", patch=patch, modalities=["video"], paths=[], decode_steps=1)

    assert causes(result) == {("frame-rate", None)}
    assert "12 frames at 7.4 fps. The file has 12 frames at 3.7 fps." in result.first_divergence.message
