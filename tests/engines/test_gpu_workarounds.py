"""What difftest does about an engine's ways on a GPU, where a CPU can show it. See also test_stand_in_card.py."""

import json

import pytest
import yaml
from safetensors.torch import load_file, save_file

from difftest.case import load_case
from difftest.checkpoint.tiny import build
from difftest.engines.workarounds import model_folder
from difftest.errors import CouldNotTest
from difftest.findings import Code, Stage, Verdict
from difftest.trace.capture import Launch
from tests.support.planted import case_file, setup

PIL_LANCZOS = 1


def run_one(runner, case, name=None):
    (result,) = runner.run(case, case.dtypes[0], only=name).engines
    return result


def test_a_folder_in_both_formats_is_loaded_by_its_files_for_transformers(run, made):
    folder = made("mistral", sliding_window=None)
    renamed = {name.removeprefix("model."): weight for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(renamed, folder / "consolidated.safetensors")
    (folder / "params.json").write_text("{}")
    result = run(folder, "vllm", paths=[])
    assert (result.verdict, result.findings) == (Verdict.MATCH, []), result.reason
    assert ["Mistral's own format" in gap.reason for gap in result.gaps if gap.stage is Stage.WEIGHTS] == [True]


def test_mistrals_own_format_is_refused_by_name(tmp_path):
    for name in ("model.safetensors", "consolidated.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(CouldNotTest, match='Remove "load_format"'):
        model_folder(Launch(model=str(tmp_path), dtype="bfloat16", args={"load_format": "mistral"}))


def test_modules_that_are_called_past_forward_are_compared(runner, tmp_path):
    result = run_one(runner, load_case(case_file(tmp_path, {"vllm": setup("vllm", "gpu_paths:call_other_forwards")})))
    assert [finding.location for finding in result.findings if not finding.consequence] == ["model.layers.1.mlp"]
    assert [gap for gap in result.gaps if gap.stage is Stage.ACTIVATIONS] == []


def test_a_refused_float32_is_skipped_with_the_reason(runner, tmp_path):
    expect = [{"engine": "vllm", "location": "model.layers.*.mlp", "reason": "It needs float32 to show."}]
    path = case_file(tmp_path, {"vllm": setup("vllm", "gpu_paths:refuse_float32")}, expect=expect)
    result = run_one(runner, load_case(path))
    assert (result.verdict, result.findings) == (Verdict.SKIPPED, [])
    assert "FLASHMLA, which does not take float32" in result.reason


def test_sglang_takes_chunks_and_prefix_hits_with_large_pages(run):
    config = {"num_hidden_layers": 1, "max_position_embeddings": 1024}
    result = run("qwen3", "sglang", config=config, setup={"args": {"page_size": 128}}, effort="standard")
    assert result.verdict is Verdict.MATCH, result.reason
    assert {"chunks", "prefix"} <= set(result.measures["reach"]["paths"])
    assert [gap for gap in result.gaps if "not exercised" in gap.reason] == []
    assert any(note.startswith("difftest set chunked_prefill_size=640.") for note in result.notes)


@pytest.fixture(scope="module")
def resized(tmp_path_factory):
    """transformers stands in for the engine, since a patch reaches its processor."""
    folder = tmp_path_factory.mktemp("resized")
    build("qwen2_5_vl", {}, model := folder / "model")
    for path in model.glob("*processor_config.json"):
        settings = json.loads(path.read_text())
        settings.get("image_processor", settings)["resample"] = PIL_LANCZOS
        path.write_text(json.dumps(settings))
    patches = ("resize_in_float", "resize_in_float_too_bright", "resize_with_bicubic", "hide_pixel_values")
    content = {"model": str(model), "dtype": "float16", "effort": "quick", "paths": [], "decode_steps": 1}
    content["engines"] = {name: setup("hf", f"gpu_paths:{name}") for name in patches}
    (folder / "case.yaml").write_text(yaml.safe_dump(content))
    return load_case(folder / "case.yaml")


@pytest.mark.xdist_group("resized")
class TestImages:
    def test_a_resize_in_floating_point_matches(self, runner, resized):
        result = run_one(runner, resized, "resize_in_float")
        assert (result.verdict, result.findings) == (Verdict.MATCH, []), result.reason
        assert any("resizes images in floating point" in note for note in result.notes)

    def test_it_does_not_excuse_one_level_of_brightness(self, runner, resized):
        finding = run_one(runner, resized, "resize_in_float_too_bright").first_divergence
        assert (finding.code, "bicubic" in finding.message) == (Code.PIXELS, False)

    def test_another_filter_is_named(self, runner, resized):
        finding = run_one(runner, resized, "resize_with_bicubic").first_divergence
        assert finding.code == Code.PIXELS
        assert "a bicubic filter, and the reference with Lanczos" in finding.message

    def test_pixel_values_that_cannot_be_read_are_a_gap(self, runner, resized):
        result = run_one(runner, resized, "hide_pixel_values")
        assert any(gap.stage is Stage.PROCESSOR and "pixel_values" in gap.reason for gap in result.gaps)
