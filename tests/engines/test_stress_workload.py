"""Faults that only the stress workload of `effort: standard` reaches, and the paths that it really takes."""

import pytest

ATTENTION = "model.layers.1.self_attn"
CHANGE_ATTENTION = """
def apply(model):
    def change(module, args, kwargs, output):
        positions = kwargs["positions"] if "positions" in kwargs else args[0]
        rows = torch.arange(len(positions))
        # The rows of one request have consecutive positions, and no prompt is both this short and in such a crowd.
        decoding = len(positions) <= 40 and bool((positions > 0).all()) and bool((positions.diff() != 1).any())
        output[{where}] *= {factor}

    model.model.layers[1].self_attn.register_forward_hook(change, with_kwargs=True)
"""
ROUND_POSITIONS = """
def apply(model):
    def rounded(module, args, kwargs):
        return args, kwargs | {"positions": kwargs["positions"].bfloat16().long()}

    model.model.layers[1].self_attn.register_forward_pre_hook(rounded, with_kwargs=True)
"""
IGNORE_TOKENS = """
def apply(model):
    from vllm.v1.request import Request

    original = Request.__init__

    def init(self, *args, **kwargs):
        original(self, *args, **kwargs)
        self.block_hashes[:] = [repr((self.cache_salt, n)).encode() for n in range(len(self.block_hashes))]

    Request.__init__ = init
"""
KEEP_EVICTED = """
def apply(model):
    from vllm.v1.core.block_pool import BlockPool

    def forget_only_the_label(self, block):
        block.reset_hash()

    BlockPool._maybe_evict_cached_block = forget_only_the_label
"""
ONE_IMAGE_KEY = """
def apply(model):
    from vllm.multimodal.hasher import MultiModalHasher

    MultiModalHasher.hash_kwargs = classmethod(lambda cls, *args, **kwargs: "0" * 64)
"""
REVERSE_PART_OF_AN_IMAGE = """
def apply(model):
    from difftest.observe.wrapping import wrap
    from vllm.v1.worker.gpu.mm.encoder_runner import EncoderRunner

    def gather(original, runner, *args, **kwargs):
        pieces, mask = original(runner, *args, **kwargs)
        whole = {len(image) for image in runner.encoder_cache.encoder_outputs.values()}
        return [piece if len(piece) in whole else piece.flip(0) for piece in pieces], mask

    wrap(EncoderRunner, "gather_mm_embeddings", gather)
"""
RESUME_WITHOUT_STATE = """
def apply(model):
    from difftest.observe.wrapping import wrap
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

    def add_request(original, state, index, request):
        original(state, index, request)
        state._mamba_state_idx_gpu[index] = -1

    wrap(MambaHybridModelState, "add_request", add_request)
"""
BRIEF = {"effort": "standard", "decode_steps": 1}
SHORT = {"inputs": [{"token_ids": [5, 6, 7]}]}
TEXT_PATHS = {"plain", "batch", "chunks", "prefix", "reuse", "wide-batch", "new-page", "look-alike"}
PRESSURE_PATHS = {"eviction", "preemption", "abort"}


def test_a_clean_engine_takes_every_path_and_matches(run, engine):
    result = run("qwen3", engine, dtype="bfloat16", effort="standard")
    reach = result.measures["reach"]
    assert (result.verdict, result.findings) == ("match", [])
    assert set(reach["paths"]) == TEXT_PATHS | PRESSURE_PATHS | ({"mixed"} if engine == "vllm" else set())
    assert (reach["longest_position"], reach["widest_step"]) == (495, 576)
    assert 32 < reach["widest_batch"] <= 40
    assert reach["screened_only"] > 20


def test_deep_effort_adds_random_schedules(run, engine):
    result = run("qwen3", engine, config={"num_hidden_layers": 1, "max_position_embeddings": 256}, effort="deep")
    assert (result.verdict, result.findings) == ("match", [])
    assert result.measures["reach"]["prompts"] > 250
    assert result.measures["reach"]["widest_batch"] > 128


@pytest.mark.parametrize(
    ("engine", "where", "factor", "first_position"),
    [
        ("vllm", "positions >= 300", 0, 300),
        ("sglang", "rows >= 512", 0, None),
        ("sglang", "(rows >= 32) & decoding", 1.1, None),
        ("vllm", "(positions == 64) & decoding & (len(rows) > 8)", 0, 64),
    ],
)
def test_a_fault_beyond_the_quick_workload_is_placed(run, engine, where, factor, first_position):
    patch = CHANGE_ATTENTION.format(where=where, factor=factor)
    first = run("qwen3", engine, dtype="bfloat16", effort="standard", patch=patch).first_divergence
    assert (first.stage, first.location) == ("activations", ATTENTION)
    assert first_position in (None, first.position)


def test_a_known_divergence_does_not_hide_a_fault_from_screening(run):
    patch = CHANGE_ATTENTION.format(where="(rows == 17) & decoding", factor=1.1)
    known = {"config": {"attention_bias": True}, "expect": [{"engine": "vllm", "code": "skipped-tensor"}]}
    result = run("qwen3", "vllm", paths=["batch"], patch=patch, **known, **BRIEF, **SHORT)
    assert result.verdict == "diverged"
    assert f"{ATTENTION} (activations), with code output" in result.reason


def test_positions_rounded_to_bfloat16(run):
    first = run("qwen3", "sglang", dtype="bfloat16", effort="standard", patch=ROUND_POSITIONS).first_divergence
    assert (first.location, first.position, first.effort) == (ATTENTION, 257, "standard")


def test_a_prefix_hash_that_ignores_the_tokens(run):
    result = run("qwen3", "vllm", effort="standard", patch=IGNORE_TOKENS)
    assert (result.verdict, result.first_divergence.code) == ("diverged", "wrong-prefix-hit")


def test_an_evicted_block_that_stays_in_the_prefix_cache(run):
    result = run("qwen3", "vllm", effort="standard", patch=KEEP_EVICTED)
    assert (result.first_divergence.stage, result.first_divergence.input) == ("cache", "after-eviction")


def test_two_images_that_share_a_cache_key(run):
    result = run("llava", "vllm", effort="standard", patch=ONE_IMAGE_KEY)
    assert result.verdict == "diverged"
    assert "wrong-prefix-hit" in [finding.code for finding in result.findings]


def test_an_image_that_is_wrong_only_when_chunked(run):
    first = run("llava", "vllm", paths=["chunks"], patch=REVERSE_PART_OF_AN_IMAGE, **BRIEF).first_divergence
    assert (first.code, first.input.rpartition("-")[2]) == ("embeddings", "chunked")


def test_a_hybrid_that_resumes_from_the_wrong_state(run):
    first = run("lfm2", "vllm", paths=["prefix"], patch=RESUME_WITHOUT_STATE, **BRIEF, **SHORT).first_divergence
    assert (first.location.rpartition(".")[2], first.input) == ("conv", "next-turn")


def test_a_hybrid_gets_a_prefix_hit(run, engine):
    result = run("lfm2", engine, effort="standard", paths=["prefix"])
    assert (result.verdict, result.findings) == ("match", [])
    assert "prefix" in result.measures["reach"]["paths"]


DROP_TOOL_TURNS = """
def apply(model):
    from vllm import LLM

    original = LLM._preprocess_chat

    def without_tools(self, chats, *args, **kwargs):
        return original(self, [[turn for turn in chat if turn["role"] != "tool"] for chat in chats], *args, **kwargs)

    LLM._preprocess_chat = without_tools
"""


def test_a_tool_reply_that_is_dropped_from_the_chat(run):
    first = run("qwen3", "vllm", effort="standard", paths=[], patch=DROP_TOOL_TURNS).first_divergence
    assert (first.code, first.input, first.effort) == ("chat-ids", "conversation", "standard")
