"""Compare a server that the user already runs, through its API alone."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from difftest.case import Setup
from difftest.engines.openai_client import Client, Refused, generated_ids
from difftest.errors import CouldNotTest
from difftest.judge import Evidence
from difftest.registry import KEY_VARIABLE
from difftest.runner.extra import served, server
from difftest.runner.reference_client import ReferenceClient
from difftest.trace.replay import Served
from difftest.trace.server import ServerOptions

_AT_ONCE = 4
"""Few, since the server has other users."""


def run(reference: ReferenceClient, setup: Setup, folder: Path) -> Evidence:
    if reference.plan.reference is None:
        raise CouldNotTest(f"A url can be compared only with transformers. {reference.plan.no_reference}")
    if reference.plan.adapters:
        raise CouldNotTest('difftest cannot judge an adapter through a url. Give the server\'s line as "command".')
    key = setup.env.get(KEY_VARIABLE) or os.environ.get(KEY_VARIABLE)
    client = Client(str(setup.url), key, reference.case.timeout)
    model = _model(client, setup, reference.case.model_name)
    exchange = server.planned(reference, ServerOptions(), folder / "server.json")
    client.send_all(exchange.requests, lambda request: {"model": model}, _AT_ONCE)
    plan_file = folder / "served.json"
    try:
        found = served.generated(lambda requests: _generate(client, model, requests), reference, plan_file)
        served.compare(found, reference, plan_file, None)
    except Refused as error:
        found = Served(failure=f"The server gives no log-probabilities for a prompt of token ids. {error}")
    found.observed = False
    return Evidence(
        plan=reference.plan,
        config=reference.config,
        checkpoint=reference.findings,
        served=found,
        server=server.with_texts(reference, exchange),
        unreadable="difftest cannot see into a server that it did not start.",
    )


def _model(client: Client, setup: Setup, checkpoint: str) -> str:
    """Return the name under which the server has the case's model."""
    if name := setup.args.get("model"):
        return str(name)
    try:
        models = client.models()
    except Refused as error:
        advice = f"Set {KEY_VARIABLE} to its key." if error.status in (401, 403) else "Check that it runs there."
        raise CouldNotTest(f"{setup.url}/models: {str(error).rstrip('.')}. {advice}") from None
    bases = [model for model in models if not model.get("parent")]  # an adapter has one
    named = [m for m in models if Path(checkpoint).name in (Path(str(m.get(key))).name for key in ("id", "root"))]
    if not named and len(bases) != 1:
        listed = ", ".join(str(model["id"]) for model in models) or "no model"
        raise CouldNotTest(f"{setup.url} serves {listed}. Say which is the case's, with args: {{model: NAME}}.")
    return str((named or bases)[0]["id"])


def _generate(client: Client, model: str, requests: list[dict[str, Any]]) -> dict[str, Any]:
    """Return what the job `serve` would. Without the generated ids, only the prompt's log-probabilities are kept."""
    results = []
    for request in requests:
        ids, options = request["ids"], {"temperature": 0, "echo": True, "logprobs": 1}
        body = {"model": model, "prompt": ids, "max_tokens": request["steps"], **options}
        reply = client.complete("completions", body)
        try:
            (choice,) = reply["choices"]
            values = [None if value is None else float(value) for value in choice["logprobs"]["token_logprobs"]]
        except (LookupError, TypeError, ValueError):
            raise Refused(200, "Its reply has no token_logprobs.") from None
        tokens = generated_ids(choice) or []
        count = len(tokens) or (reply.get("usage") or {}).get("completion_tokens") or request["steps"]
        if len(values) != len(ids) + count:
            raise Refused(200, f"It gives {len(values)} of them for {len(ids) + count} tokens, so it ignores echo.")
        results.append((tokens, values[1 : len(ids) + len(tokens)]))
    return {"differs": True, "results": results}
