"""`run --watch` judges the code as it is now, whichever process had already imported it."""

from contextlib import closing

import pytest

from benchmarks.speed.checkout import edit, editable_copy
from benchmarks.speed.command import Watching
from tests.support.planted import case_file

pytestmark = pytest.mark.slow

RIGHT, WRONG = "self.head_dim**-0.5", "self.head_dim**-0.4"
PATCH = """
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "lib"))
from factors import FACTOR

def apply(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output * FACTOR * 1.0)
"""


def location(watching):
    """Return where the next run first diverges, or None if it matches."""
    result = watching.next_result()
    assert result.verdict in ("match", "diverged"), watching.output
    return result.first_divergence and result.first_divergence.location


def imports(out, engine):
    return len([*out.glob(f"logs/import-{engine}-*.log")])


def test_each_kind_of_edit_is_seen_in_vllm(tmp_path):
    python, package = editable_copy("vllm", tmp_path)
    model, layer = package / "model_executor/models/qwen3.py", package / "model_executor/layers/activation.py"
    patch, helper, out = tmp_path / "fix.py", tmp_path / "lib/factors.py", tmp_path / "out"
    helper.parent.mkdir()
    helper.write_text("FACTOR = 1.0")
    patch.write_text(PATCH)
    case = case_file(tmp_path, {"vllm": {"python": str(python), "patch": "fix.py:apply"}}, effort="quick")

    with closing(Watching(case, out)) as watching:
        assert location(watching) is None

        edit(patch, "* 1.0", "* 1.1")
        assert location(watching) == "model.layers.1.mlp"
        assert "reference pass" not in watching.output, "the reference is kept"
        edit(helper, "1.0", "1 / 1.1")
        assert location(watching) is None

        edit(model, RIGHT, WRONG)
        assert location(watching) == "model.layers.0.self_attn"

        edit(case, "decode_steps", "decode_stpes")
        watching.wait()
        assert 'unknown key "decode_stpes"' in watching.output
        # This patch repairs the model's file after the engine has imported it.
        repair = f"file = Path({str(model)!r}); text = file.read_text()\n"
        repair += f"if {WRONG!r} in text: file.write_text(text.replace({WRONG!r}, {RIGHT!r}))\n"
        edit(patch, "def apply", f"{repair}def apply")
        watching.wait()
        edit(case, "decode_stpes", "decode_steps")
        assert location(watching) is None
        assert "qwen3.py changed during the run" in watching.output
        assert "diverge" not in watching.output
        assert imports(out, "vllm") == 1

        edit(layer, "return F.silu(x[..., :d]) * x[..., d:]", "return F.gelu(x[..., :d]) * x[..., d:]")
        assert location(watching) == "model.layers.0.mlp"
        assert (imports(out, "vllm"), imports(out, "hf")) == (2, 1)


def test_a_match_at_quick_effort_is_not_the_last_word(tmp_path):
    patch, out = tmp_path / "fix.py", tmp_path / "out"
    hook = "lambda module, args, output: output * (1.5 if output.shape[-2] > ROWS else 1)"
    patch.write_text(f"ROWS = 9999\ndef apply(model):\n    model.model.layers[1].mlp.register_forward_hook({hook})\n")
    case = case_file(tmp_path, {"hf": {"patch": "fix.py:apply"}}, effort="standard", paths=["chunks"])

    with closing(Watching(case, out)) as watching:
        assert location(watching) is None
        edit(patch, "9999", "0")
        assert location(watching) == "model.layers.1.mlp"
        assert "a match at quick effort" not in watching.output
        edit(patch, "ROWS = 0", "ROWS = 200")
        assert location(watching) == "model.layers.1.mlp"
        assert "a match at quick effort" in watching.output


def test_sglang_is_not_imported_again_for_a_model_file_although_it_imports_them_all(tmp_path):
    python, package = editable_copy("sglang", tmp_path)
    case, out = case_file(tmp_path, {"sglang": {"python": str(python)}}, effort="quick"), tmp_path / "out"

    with closing(Watching(case, out)) as watching:
        assert location(watching) is None
        # Qwen3 takes its MLP from this file.
        edit(package / "srt/models/qwen2.py", "self.act_fn(gate_up)", "self.act_fn(gate_up) * 1.1")
        assert location(watching) == "model.layers.0.mlp"
        edit(package / "srt/models/qwen3.py", RIGHT, WRONG)
        assert location(watching) == "model.layers.0.self_attn"
        assert imports(out, "sglang") == 1
