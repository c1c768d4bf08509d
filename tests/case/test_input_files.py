"""Files of inputs, in the formats and layouts in which people keep them."""

import base64
import csv
import gzip
import io
import json
import re
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from difftest.case import Overrides, load_case, load_targets
from difftest.errors import BadUsage

PROMPTS = [
    "The capital of France is",
    "Hello, tell me a story",
    'She said "no"; he left.',
    '"Quoted" from the start',
    "Grüße aus Köln, naïve café",
    "It\u2019s 5 € \u2013 or £4…",
    "42",
    "007",
    "1,5",
    "null",
    "NA",
    "TRUE",
    "2024-01-02",
    "a | b | c",
    "# not a comment",
    "- a dash: and a colon",
    "[1, 2, 3]",
    '{"looks": "like JSON"}',
    "C:\\new\\table",
    "  spaces around  ",
]
ROWS = [{"id": number, "prompt": prompt, "answer": "Yes"} for number, prompt in enumerate(PROMPTS)]
HI, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A"}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (4, 4), colour).save(file, "png")
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def chat(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.fixture
def read(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)

    def write_and_load(name, content, **keys):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        Path("a.yaml").write_text(json.dumps({"model": "a/b", "inputs": {"file": name, **keys}}))
        return load_case("a.yaml")

    return write_and_load


def prompts(case):
    return [item.prompt for item in case.inputs]


TEXT_FILES = {
    "lines.jsonl": jsonl(ROWS),
    "lines.json": jsonl(ROWS),
    "lines.txt": jsonl(ROWS),
    "lines.data": jsonl(ROWS),
    "lines.csv": jsonl(ROWS),
    "array.txt": json.dumps(ROWS, indent=2),
    "with-a-list.json": jsonl({"sentence": p, "tags": ["a", "b"]} for p in PROMPTS),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "strings.json": json.dumps(PROMPTS, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "wrapped-strings.json": json.dumps({"prompts": PROMPTS}),
    "alpaca.json": json.dumps([{"instruction": p, "input": "", "output": "Yes", "text": "All"} for p in PROMPTS]),
    "batch.jsonl": jsonl({"custom_id": "r", "url": "/v1/completions", "body": {"prompt": p}} for p in PROMPTS),
    "unknown-column.jsonl": jsonl({"id": "q", "sentence": p, "label": 1} for p in PROMPTS),
    "plain.txt": "\n".join(PROMPTS),
}
TABLES = {
    "commas.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "declared.csv": "sep=;\n" + table(delimiter=";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "titled.csv": "Our evaluation; March,,\n,,\n" + table().replace("prompt", "Prompt ") + ",,\n,,\n",
    "one-column.csv": table([{"question": p} for p in PROMPTS]),
    "one-column-semicolons.csv": table([{"question": p} for p in PROMPTS], delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.txt": table(delimiter="\t"),
    "commas.txt": table(),
    "commas-in-a-name.tsv": table(delimiter="\t").replace("answer", "yes, no, both, neither"),
}
BINARY_FILES = {
    "table.parquet": parquet(ROWS),
    "book.xlsx": workbook(Notes=[["Read me"]], Data=[list(ROWS[0]), *([*row.values()] for row in ROWS)]),
    "lines.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
}
CHAT_FILES = {
    "openai.jsonl": jsonl({"id": 1, "messages": [*chat(p)["messages"], ANSWER]} for p in PROMPTS),
    "batch.jsonl": jsonl({"custom_id": "r", "method": "POST", "body": {"model": "m", **chat(p)}} for p in PROMPTS),
    "sharegpt.json": json.dumps(
        [{"id": "x", "conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": "A"}]} for p in PROMPTS]
    ),
    "bare.jsonl": jsonl(chat(p)["messages"] for p in PROMPTS),
    "trl.parquet": parquet([{"prompt": chat(p)["messages"]} for p in PROMPTS]),
    "cells.csv": table([{"id": 1, "messages": json.dumps(chat(p)["messages"])} for p in PROMPTS]),
}


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
@pytest.mark.parametrize("name", TEXT_FILES | TABLES)
def test_the_same_prompts_from_each_text_format(read, name, encoding, newline):
    content = (TEXT_FILES | TABLES)[name].replace("\n", newline).encode(encoding)
    case = read(name, content)
    assert prompts(case) == PROMPTS
    assert [item.name for item in case.inputs] == [f"{Path(name).stem}-{number}" for number in range(1, 21)]


@pytest.mark.parametrize("name", [*TABLES, "plain.txt"])
def test_the_same_prompts_in_the_code_page_of_windows(read, name):
    case = read(name, (TEXT_FILES | TABLES)[name].replace("\n", "\r\n").encode("cp1252"))
    assert prompts(case) == PROMPTS
    assert "It is not Unicode, and was read as Windows-1252." in case.input_notes[0]


@pytest.mark.parametrize("name", BINARY_FILES)
def test_the_same_prompts_from_each_binary_format(read, name):
    assert prompts(read(name, BINARY_FILES[name])) == PROMPTS


@pytest.mark.parametrize("name", CHAT_FILES)
def test_the_same_chats_from_each_format(read, name):
    assert [list(item.messages) for item in read(name, CHAT_FILES[name]).inputs] == [
        chat(prompt)["messages"] for prompt in PROMPTS
    ]


def test_cells_keep_line_breaks_and_numbers_as_a_spreadsheet_shows_them(read):
    assert prompts(read("a.csv", 'id,prompt\r\n1,"a\r\n\r\nb 東京"\r\n')) == ["a\n\nb 東京"]
    assert prompts(read("a.xlsx", workbook(Data=[["prompt"], [42], [1.5], ["a\nb"]]))) == ["42", "1.5", "a\nb"]


def test_one_note_says_what_was_used(read):
    assert read("a.csv", table()).input_notes == ('a.csv: 20 inputs, from "prompt". Ignored: "id", "answer".',)
    assert read("a.json", CHAT_FILES["sharegpt.json"], limit=3).input_notes == (
        'a.json: 3 inputs, from "conversations". Ignored: "id". The assistant\'s last turn was left out of 3.',
    )
    assert load_case("a.yaml", Overrides(prompts=["Hi"])).input_notes == ()


def test_a_row_with_an_empty_input_is_skipped_and_counted(read):
    case = read("a.csv", "id,prompt,text\n1,a,x\n2,,y\n3,b,z\nTotal,,\n")
    assert [(item.name, item.prompt) for item in case.inputs] == [("a-1", "a"), ("a-3", "b")]
    assert case.input_notes[0].endswith("Rows skipped for an empty input: 2.")


def test_an_empty_first_row_does_not_take_another_column(read):
    assert prompts(read("a.csv", "prompt,text\n,The answer\nb,y\n")) == ["b"]
    assert prompts(read("a.json", '["", "b"]')) == ["b"]


def test_a_json_array_takes_numbers_of_any_size(read):
    row = {"id": 2**64, "prompt": "a", "chat_template_kwargs": {"scale": 0.1}}
    assert read("a.json", json.dumps([row])).inputs[0].chat_template_kwargs == {"scale": 0.1}


def test_the_note_names_what_a_table_leaves_out(read):
    case = read("a.csv", ",prompt,\n0,a,\n,prompt,\n1,b,mine\n,prompt,\n")
    assert case.input_notes == (
        'a.csv: 2 inputs, from "prompt". Rows that repeat the header were skipped. '
        "Text in a column without a name was ignored.",
    )
    assert prompts(read("a.csv", "id,prompt\n1,a,\n2,b,\n")) == ["a", "b"]


def test_json_lines_that_the_first_release_took_keep_their_meaning(read, tmp_path):
    case = read("a.json", "\n" + jsonl([{"messages": [HI, ANSWER]}]))
    assert [(item.name, item.messages) for item in case.inputs] == [("a-2", (HI, ANSWER))]
    assert "The assistant's last turn was kept in 1" in case.input_notes[0]
    assert read("a.jsonl", jsonl([{"messages": [HI, ANSWER]}]), column="messages").inputs[0].messages == (HI,)
    Path("[1].png").write_bytes(png("red"))
    (item,) = read("a.jsonl", jsonl([chat([{"type": "image", "url": URL}]) | {"images": "[1].png"}])).inputs
    assert (item.images, item.messages[0]["content"]) == ((tmp_path / "[1].png",), [{"type": "image"}])


def test_a_row_of_data_is_not_taken_for_the_header(read):
    with pytest.raises(BadUsage, match='which of the columns "kind", "sentence" is the input'):
        read("a.csv", "kind,sentence\nclaim,It is.\nquestion,Is it?\nclaim,It is not.\n")


def test_column_settles_what_is_ambiguous(read):
    rows = jsonl([{"prompt": "a", **chat("b"), "Answer": "c"}])
    with pytest.raises(BadUsage, match=r'^a\.jsonl:1: .* any of the columns "prompt", "messages"\. .*"column"'):
        read("a.jsonl", rows)
    assert read("a.jsonl", rows, column="messages").inputs[0].messages[0]["content"] == "b"
    assert prompts(read("a.jsonl", rows, column="answer")) == ["c"]
    with pytest.raises(BadUsage, match=r'unknown column "anser"\. Did you mean "Answer"'):
        read("a.jsonl", rows, column="anser")


def test_flags_name_the_column_and_the_limit(read):
    Path("a.csv").write_text("Frage;Antwort\nWo, bitte?;Hier\nWann?;Jetzt\n")
    overrides = Overrides(inputs=Path("a.csv"), column="Frage", limit=1)
    (case,) = load_targets(["a/b"], overrides)
    assert prompts(case) == ["Wo, bitte?"]
    assert "--column Frage --limit 1" in " ".join(overrides.arguments(case, None))
    with pytest.raises(BadUsage, match=r"^--column: this goes with --inputs"):
        load_targets(["a/b"], Overrides(column="Frage"))
    with pytest.raises(BadUsage, match=r"^--limit: limit: expected at least 1"):
        load_targets(["a/b"], Overrides(inputs=Path("a.csv"), limit=0))


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [
        ("a.jsonl", "", '{"prompt": "Hi"}\n'),
        ("a.json", "[", '{"prompt": "Hi"},\n'),
        ("a.csv", "id,prompt\n", "1,Hi\n"),
        ("a.txt", "", "Hi\n"),
    ],
)
def test_a_limit_reads_only_the_start_of_a_file_of_any_size(read, name, start, row):
    read(name, start + row * 100_000, limit=1)
    with Path(name).open("r+b") as file:
        file.truncate(2**33)  # sparse, and not valid in any format
    assert prompts(load_targets(["a/b"], Overrides(inputs=Path(name), limit=2))[0]) == ["Hi", "Hi"]
    with pytest.raises(BadUsage, match=r'larger than the limit of 256 MiB\. .*"limit"'):
        load_targets(["a/b"], Overrides(inputs=Path(name)))


def test_a_limit_reads_only_the_first_row_groups_of_parquet(read):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS * 50), file, row_group_size=200)
    start = pyarrow.parquet.read_metadata(file).row_group(4).column(1).data_page_offset
    damaged = file.getvalue()[:start] + b"\xff" * 16 + file.getvalue()[start + 16 :]
    assert prompts(read("a.parquet", damaged, limit=20)) == PROMPTS
    with pytest.raises(BadUsage, match=r"^a\.parquet: cannot be read"):
        read("a.parquet", damaged)


def test_alpaca_joins_its_input_and_becomes_a_chat_if_it_has_turns(read):
    rows = [
        {"instruction": "Add.", "input": "1 2"},
        {"instruction": "Hi", "system": "Be kind.", "history": [["a", "b"]]},
    ]
    plain, turns = read("a.json", json.dumps(rows)).inputs
    assert plain.prompt == "Add.\n\n1 2"
    assert [tuple(message.values()) for message in turns.messages] == [
        ("system", "Be kind."),
        ("user", "a"),
        ("assistant", "b"),
        ("user", "Hi"),
    ]


def test_tool_calls_are_the_same_from_openai_sharegpt_and_parquet(read):
    add, call = {"name": "add", "parameters": {}}, {"name": "add", "arguments": {"a": 1}}
    openai = {
        "tools": [{"function": add, "type": "function"}],
        "messages": [
            HI,
            {"role": "assistant", "content": None, "tool_calls": [{"function": call | {"arguments": '{"a": 1}'}}]},
            {"role": "tool", "content": "1"},
        ],
    }
    turns = [("human", "Hi"), ("function_call", json.dumps(call)), ("observation", "1"), ("gpt", "One.")]
    sharegpt = {"tools": json.dumps([add]), "conversations": [{"from": who, "value": text} for who, text in turns]}
    stored = parquet([openai | {"tools": json.dumps(openai["tools"])}])
    for item in (*read("a.jsonl", jsonl([openai, sharegpt])).inputs, *read("a.parquet", stored).inputs):
        assert json.dumps(item.tools) == json.dumps([{"type": "function", "function": add}])
        assert item.messages == (
            HI,
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "content": "1"},
        )


def test_images_are_data_urls_or_local_files(read, tmp_path):
    Path("b c.png").write_bytes(png("blue"))
    red, blue = data_url(png("red")), tmp_path / "b c.png"
    urls = [{"url": red, "detail": "low"}, {"url": "b c.png"}, blue.as_uri()]
    parts = [{"type": "text", "text": "Which?"}, *({"type": "image_url", "image_url": url} for url in urls)]
    (item,) = read("a.jsonl", jsonl([chat(parts)])).inputs
    assert (item.images, item.files) == ((red, blue, blue), [blue])
    assert item.messages[0]["content"] == [parts[0], *[{"type": "image"}] * 3]
    assert type(item).model_validate_json(item.model_dump_json()).model_dump() == item.model_dump()

    llava = {"image": {"bytes": png("red")}, "conversations": [{"from": "human", "value": "See <image>\nWhich?"}]}
    (item,) = read("a.parquet", parquet([llava])).inputs
    assert base64.b64decode(item.images[0].partition(",")[2]) == png("red")
    assert [part.get("text") for part in item.messages[0]["content"]] == ["See ", None, "\nWhich?"]


def test_audio_and_videos_are_found_like_images(read, tmp_path):
    clip, sound = tmp_path / "a.mp4", base64.b64encode(b"RIFF").decode()
    clip.write_bytes(b"")
    parts = [{"video": "a.mp4"}, {"type": "input_audio", "input_audio": {"data": sound, "format": "wav"}}]
    marked = {"video": "a.mp4", "audios": ["a.mp4"], "conversations": [{"from": "human", "value": "<video>Hi<audio>"}]}
    first, second = read("a.jsonl", jsonl([chat(parts), marked])).inputs
    assert (first.videos, first.audio, first.files) == ((clip,), (f"data:audio/wav;base64,{sound}",), [clip])
    assert first.messages[0]["content"] == [{"type": "video"}, {"type": "audio"}]
    assert second.messages[0]["content"] == [{"type": "video"}, {"type": "text", "text": "Hi"}, {"type": "audio"}]
    moved = second.map_files(lambda path: path.with_name("b.mp4"))
    assert moved.videos == moved.audio == (tmp_path / "b.mp4",)


URL = "https://images.invalid/a.png"


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("a.jsonl", chat([{"type": "image_url", "image_url": {"url": URL}}]), "fetches nothing from the network"),
        ("a.jsonl", chat([{"type": "image", "url": URL}]), "fetches nothing from the network"),
        ("a.jsonl", {"prompt": "Hi", "images": [URL]}, "fetches nothing from the network"),
        ("a.jsonl", chat([{"type": "video_url", "video_url": {"url": URL}}]), "the video is a URL"),
        ("a.jsonl", chat([{"type": "file", "file": {"file_id": "a"}}]), 'and not this "file"'),
        ("a.jsonl", chat([{"type": "input_audio", "input_audio": {"data": ""}}]), "this data URL holds no audio"),
        ("a.jsonl", chat([{"type": "image_url", "image_url": data_url(b"text")}]), "this data URL holds no image"),
        ("a.jsonl", chat([{"type": "image"}]), "this part has no image"),
        ("a.jsonl", chat([{"words": "Hi"}]), 'a content part needs a "type"'),
        ("a.jsonl", {"messages": [HI], "tools": [{"type": "web_search"}]}, 'expected a function with a "name"'),
        ("a.jsonl", {"messages": [HI], "chat_template_kwargs": {"tokenize": True}}, '"tokenize" is an argument'),
        ("a.jsonl", {"conversations": [{"from": "humna", "value": "Hi"}]}, 'Did you mean "human"'),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "\\ud800"}]}', "half a pair"),
        ("a.jsonl", {"premise": "a", "hypothesis": "b"}, 'which of the columns "premise", "hypothesis" is the input'),
        ("a.json", '[{"prompt": "a"}, {"prompt": "b', "a.json, row 2: not valid JSON"),
        ("a.json", '[{"prompt": "a"}, {"prompt": "b", "prompt": "c"}]', 'a.json, row 2: duplicate key "prompt". Keep'),
        ("a.json", '{"data": ["a"],\n"data": ["b"]}', 'duplicate key "data"'),
        ("a.csv", 'messages\n"[{""role"": ""a"", ""role"": ""b""}]"\n', 'a.csv:2: messages: duplicate key "role"'),
        ("a.csv", "id,prompt,notes\n1,Hi,\n2,Hello, you,\n", "a.csv:3: this row has 4 cells, and the header 3"),
        ("a.csv", "sentence,label\n42,yes\nIs it so?,no\n", 'a.csv:3: cannot tell which of the columns "label", "sent'),
        ("a.csv", "sentence,sentence\nOne,Two\n", 'which of the columns "sentence", "sentence (2)" is the input'),
        ("a.csv", "kind,words\nclaim,So\nquestion,Why\nclaim,No\n", 'which of the columns "kind", "words" is the'),
        ("a.csv", "prompt,text\n,Hi\n", 'has no inputs. "prompt" is empty in every row.'),
        ("a.json", '[{"answer": "a"}, {"prompt": "b", "answer": "c"}]', 'any of the columns "answer", "prompt"'),
        ("a.json", "[]", "a.json: has no inputs"),
        ("a.csv", "id,prompt\n1,Hello, you\n", "a.csv:2: this row has 3 cells, and the header 2"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,"Hello\n3,Hi\n', "a.csv:4: not valid CSV"),
        ("a.csv", "Questions,\nid,sentence\n1,Hi\n", 'whether "Questions" is a header'),
        ("a.csv", "id,prompt\n1,\n", "a.csv: has no inputs"),
        ("a.csv", "prompt,Prompt\na,b\n", 'two columns are named "prompt"'),
        ("a.csv", "What is this?\nAnd this?\n", 'whether "What is this?" is a header or a prompt'),
        ("a.csv", "1,What is this?\n2,And this?\n", '"What is this?" is a header or a prompt'),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("a.txt", png("red"), "a.txt:1: not valid Unicode text"),
        ("a.parquet", parquet(ROWS)[:-9], "a.parquet: cannot be read as Parquet"),
        ("a.xlsx", "id,prompt\n", "a.xlsx: cannot be read as a spreadsheet"),
        ("a.jsonl.gz", "Hi", "a.jsonl.gz: cannot be read"),
        ("a.pdf", "%PDF", "a.pdf: cannot tell its format"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_file_that_would_be_misread_is_refused(read, name, content, error):
    with pytest.raises(BadUsage, match=re.escape(error)):
        read(name, json.dumps(content) if isinstance(content, dict) else content)


@pytest.mark.parametrize(
    ("name", "content", "pair", "prompt"),
    [
        ("a.jsonl", '{"pair": ["Why?", "Because."]}', ("Why?", "Because."), None),
        ("a.csv", 'id,pair\n1,"[""Why?"", ""Because.""]"\n', ("Why?", "Because."), None),
        ("a.csv", "pair,prompt\nen-de,Why?\n", None, "Why?"),
    ],
)
def test_a_column_of_pairs_gives_pairs_only_if_it_holds_lists(tmp_path, name, content, pair, prompt):
    (tmp_path / name).write_text(content)
    (tmp_path / "case.yaml").write_text(f"model: a/b\ninputs: {{file: {name}}}")

    (found,) = load_case(tmp_path / "case.yaml").inputs

    assert (found.pair, found.prompt) == (pair, prompt)


def test_plain_text_among_pairs_is_named_with_its_line(read):
    with pytest.raises(BadUsage, match=r"a.jsonl:2.*pair.*list"):
        read("a.jsonl", jsonl([{"pair": ["Why?", "Because."]}, {"pair": "Why?"}]))
