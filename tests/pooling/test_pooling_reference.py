"""The reference for pooling models against sentence-transformers itself, and the rules that need no engine."""

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from difftest.case import load_case
from difftest.checkpoint import tiny
from difftest.checkpoint.check import check
from difftest.checkpoint.folder import listing, side_files, write_json
from difftest.engines.hf import encoding
from difftest.errors import BadUsage, CouldNotTest
from difftest.judge import Evidence, pooling
from difftest.reference.conventions import relative_error
from difftest.reference.model import ReferenceModel
from difftest.reference.planning import make_plan
from difftest.reference.pooling.outputs import Outputs
from difftest.runner import unsupported
from difftest.trace.capture import Processed
from difftest.trace.plan import Plan, PlannedInput, PlanRequest
from difftest.trace.pooling import Pooling
from difftest.trace.replay import Replay, StepTaken


def planned(folder, task, *inputs):
    request = PlanRequest(checkpoint=str(folder), reference=str(folder), dtype="float32", task=task)
    request.inputs = [*inputs] or None
    reference = ReferenceModel(request, folder)
    return reference, make_plan(reference, folder)


def compared(reference, plan, item, output):
    """Return the relative error of `output`, which may be a function of the reference's rows, and the record."""
    with torch.no_grad():
        rows = encoding.logits(reference.model("float32"), item.ids, reference.processor_outputs(item))[0]
    found = Outputs(reference, plan).compare(item, output(rows) if callable(output) else output, rows, None, rows)
    return float(relative_error(found.engine, found.reference).max()), found.record


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A model as sentence-transformers saves it, with a default prompt that is not pooled, and a dense layer."""
    tiny.build("bert", {}, base := tmp_path_factory.mktemp("base"), "embed")
    torch.manual_seed(0)
    first = modules.Transformer(str(base), max_seq_length=40)
    width = first.get_embedding_dimension()
    rest = [modules.Pooling(width, "mean", include_prompt=False), modules.Dense(width, 24), modules.Normalize()]
    model = SentenceTransformer(modules=[first, *rest], prompts={"q": "query: "}, default_prompt_name="q", device="cpu")
    model.save(str(folder := tmp_path_factory.mktemp("saved")), create_model_card=False)
    return model, folder


def test_the_reference_gives_the_librarys_embedding_and_truncation(library):
    (model, folder), long = library, "The tide is out. " * 9
    reference, plan = planned(folder, "embed", PlannedInput(name="a", prompt="Hi"), PlannedInput(name="b", prompt=long))

    error, record = compared(reference, plan, plan.inputs[0], model.encode(["Hi"], convert_to_tensor=True))

    assert (error < 1e-5, record.prescribed) == (True, True)
    assert plan.too_long[0].ids == model.preprocess([long], prompt="query: ")["input_ids"][0].tolist()
    assert len(plan.inputs[1].ids) <= 32
    assert {"1_Pooling/config.json", "2_Dense/model.safetensors"} <= {*side_files(listing(folder))}
    assert check(str(folder)).findings == []


def test_an_output_without_the_dense_layer_is_explained(library):
    reference, plan = planned(library[1], "embed", PlannedInput(name="a", prompt="Hi"))
    rows = encoding.logits(reference.model("float32"), plan.inputs[0].ids, {})[0].detach()

    found = Outputs(reference, plan).compare(plan.inputs[0], rows[-1:], rows, None, rows)

    assert found.record.found == "the last token's vector, without the dense layers, not normalised"


def test_a_module_that_is_not_judged_is_refused_by_name(tmp_path):
    tiny.build("bert", {}, tmp_path, "embed")
    kinds = ("sentence_transformers.models.Transformer", "pylate.models.Dense")
    write_json(tmp_path / "modules.json", [{"type": kind, "path": ""} for kind in kinds])

    with pytest.raises(CouldNotTest, match=r"lists Transformer, pylate\.models\.Dense"):
        planned(tmp_path, "embed")


def test_a_score_is_judged_by_the_size_of_its_terms_and_the_configs_activation(tmp_path):
    tiny.build("bert", {}, tmp_path / "open", "score")
    reference, plan = planned(tmp_path / "open", "score")
    pair = next(item for item in plan.inputs if item.pair)
    assert (pair.token_types[0], pair.token_types[-1], plan.pooling.causal) == (0, 1, False)

    assert compared(reference, plan, pair, lambda rows: rows[-1:, :1].sigmoid())[0] == 0
    assert 0.03 < compared(reference, plan, pair, lambda rows: rows[-1:, :1] + 0.1 * rows[-1:].abs().max())[0] < 0.11

    identity = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}
    tiny.build("bert", identity, tmp_path / "raw", "score")
    error, record = compared(*planned(tmp_path / "raw", "score"), pair, lambda rows: rows[-1:, :1].sigmoid())
    assert (error > 0.1, record.found) == (True, "the sigmoid of the head's logits")


@pytest.mark.parametrize(
    ("ids", "severities"),
    [([1, 5, 6, 7, 2], []), ([1, 5, 6, 7, 8, 9, 2], ["warning"]), ([1, 5, 6, 7, 8], ["error"]), ([1, 5, 2], ["error"])],
)
def test_another_cut_is_an_error_and_no_cut_a_warning(ids, severities):
    plan = Plan(dtype="float32", inputs=[], too_long=[PlannedInput(name="a", prompt="x", ids=[1, 5, 6, 7, 2])])

    outcome = pooling.judge_truncation(Evidence(plan=plan, processed=Processed(ids={"a": ids})))

    assert [finding.severity for finding in outcome.findings] == severities


@pytest.mark.parametrize(("causal", "starts", "found"), [(False, [0, 64], 1), (False, [0], 0), (True, [0, 64], 0)])
def test_only_an_encoder_must_run_a_prompt_whole(causal, starts, found):
    plan = Plan(dtype="float32", inputs=[], pooling=Pooling(causal=causal))
    replay = Replay(steps={"a": [StepTaken(start=start, batched=False, used_slot=False) for start in starts]})

    assert len(pooling.judge_whole_prompts(Evidence(plan=plan, replay=replay)).findings) == found


@pytest.mark.parametrize(
    ("keys", "task", "problem"),
    [
        ("lora: tiny", "embed", "together with LoRA adapters"),
        ("tolerance: {kl: 0.1}", "score", "together with a tolerance"),
        ("speculative: ngram", "transcribe", "together with speculative decoding"),
        ("inputs: [{pair: [a, b]}]", "generate", "needs a cross-encoder"),
    ],
)
def test_what_a_task_is_not_judged_with_is_refused_by_name(tmp_path, keys, task, problem):
    (tmp_path / "case.yaml").write_text(f"model: a/b\n{keys}")

    with pytest.raises((BadUsage, CouldNotTest), match=problem):
        unsupported.refuse_with_task(load_case(tmp_path / "case.yaml"), task)
