"""The reference's checkpoint, as an engine's arguments redefine it."""

import json

import pytest

from difftest.checkpoint.overlay import Overlay, overridden

NEW = {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}
YARN = {"rope_type": "yarn", "factor": 2}


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        (NEW, {"rope_scaling": YARN}, {"rope_parameters": YARN | {"rope_theta": 5.0}}),
        ({"rope_theta": 5.0, "rope_scaling": None}, {"rope_scaling": YARN}, {"rope_theta": 5.0, "rope_scaling": YARN}),
        (NEW, {"rope_theta": 7}, {"rope_parameters": {"rope_type": "default", "rope_theta": 7}, "rope_theta": 7}),
        ({"rope_parameters": YARN | {"rope_theta": 5.0}}, {"rope_scaling": None}, NEW),
        ({"text_config": {"a": 1, "b": 1}}, {"text_config": {"a": 2}}, {"text_config": {"a": 2, "b": 1}}),
    ],
)
def test_an_override_keeps_what_it_does_not_name(config, overrides, expected):
    assert overridden(config, overrides) == expected


def test_the_checkpoint_is_linked_and_never_written(tmp_path):
    files = {
        "model": {"config.json": "{}", "vocab.json": "a", "chat_template.jinja": "a", "model.safetensors": "a"},
        "other": {"config.json": "b", "tokenizer.json": "b", "chat_template.jinja": "b"},
    }
    for folder, contents in files.items():
        (tmp_path / folder).mkdir()
        for name, text in contents.items():
            (tmp_path / folder / name).write_text(text)
    overlay = Overlay(config={"a": 1}, tokenizer=str(tmp_path / "other"), chat_template="c")
    written = {path.name: path.read_text() for path in overlay.write(tmp_path / "model", tmp_path / "out").iterdir()}
    assert json.loads(written.pop("config.json")) == {"a": 1}
    assert written == {"tokenizer.json": "b", "chat_template.jinja": "c", "model.safetensors": "a"}
    assert {name: {path.name: path.read_text() for path in (tmp_path / name).iterdir()} for name in files} == files
