"""Conversations through chat templates. Each expected text is written out, with its targets between ⟦ and ⟧."""

import json
from itertools import groupby

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from colo.errors import ColoError
from colo.tasks import Seq2Seq, TextClassification
from tests.data.helpers import epoch, load, save_tokenizer, write_jsonl

MARKERS = ["<turn>", "</turn>", "<call>", "</call>", "<think>", "</think>", "<user>", "<tool>", "<bot>", "<stop>"]
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"  # noqa: E501
TOOLS = "{% for t in tools or [] %}{{ t.function.name }}({{ t.function.parameters | tojson }});{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<turn>assistant:{% endif %}"


def template(body="{{ m.content }}" + CALLS, end="</turn>", start=TOOLS, only="true"):
    return start + "{% for m in messages if " + only + " %}<turn>{{ m.role }}:" + body + end + "{% endfor %}" + PROMPT


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def calling(name, arguments):
    return assistant(None, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def tool(name, *parameters):
    return {"type": "function", "function": {"name": name, "parameters": dict.fromkeys(parameters, "text")}}


REPLY = {"role": "tool", "content": "06:00"}
TIDE = [user("When?"), calling("tide", {"port": "Oban"}), REPLY, assistant("At six.")]
TIDE_TEXT = (
    '<turn>user:When?</turn><turn>assistant:⟦<call>tide {"port": "Oban"}</call></turn>⟧'
    "<turn>tool:06:00</turn><turn>assistant:⟦At six.</turn>⟧"
)
TWO_TURNS = [user("a"), assistant("b"), user("c"), assistant("d")]


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = save_tokenizer(folder, chat_template=template())
    tokenizer.add_tokens(MARKERS)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def read(tmp_path, tokenizer_folder):
    """Loads records, or a file, and returns each row's text with its targets marked."""

    def read(source, **settings):
        path = write_jsonl(tmp_path / "rows.jsonl", source) if isinstance(source, list) else source
        read.corpus = load(path, **{"tokenizer": tokenizer_folder, **settings})
        return marked_rows(read.corpus)

    return read


def marked_rows(corpus):
    decode, batch, texts = corpus.encoding.tokenizer.as_transformers().decode, epoch(corpus), []
    for ids, labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True):
        pairs = zip(ids[mask == 1].tolist(), labels.tolist(), strict=False)
        runs = groupby(pairs, key=lambda pair: pair[1] == pair[0])
        texts.append("".join(("⟦{}⟧" if on else "{}").format(decode([pair[0] for pair in run])) for on, run in runs))
    return texts


def stop_tokens(corpus):
    return set(corpus.encoding.tokenizer.as_transformers().convert_ids_to_tokens(list(corpus.stop_token_ids)))


NEXT_SPEAKER = (
    "{% for m in messages %}{{ {'user': '<user>', 'tool': '<tool>', 'assistant': '<bot>'}[m.role] }}{{ m.content }}"
    + CALLS
    + "{% endfor %}{{ '<bot>' if add_generation_prompt }}"
)
LAST_THINKS = "{{ '<think></think>' if m.role == 'assistant' and loop.last }}{{ m.content }}" + CALLS


@pytest.mark.parametrize(
    "chat_template, expected, stops",
    [
        (template(), TIDE_TEXT, {"</turn>"}),
        (template(LAST_THINKS), TIDE_TEXT.replace("⟦At", "⟦<think></think>At"), {"</turn>"}),
        (template(end="</turn>{{ '\\n' }}"), TIDE_TEXT.replace("<turn>", "\n<turn>")[1:] + "\n", {"</turn>"}),
        (template().replace(PROMPT, ""), TIDE_TEXT, {"</turn>"}),
        (template().replace(PROMPT, "<turn>assistant:"), TIDE_TEXT + "<turn>assistant:", {"</turn>"}),
        (
            template(end="{{ '<stop>' if loop.last and m.role == 'assistant' else '</turn>' }}"),
            TIDE_TEXT.replace("six.</turn>", "six.<stop>"),
            {"</turn>", "<stop>"},
        ),
        (template("{% for part in m.content %}{{ part.text }}{% endfor %}" + CALLS), TIDE_TEXT, {"</turn>"}),
        (template().replace("c.function.arguments | tojson", "'' + c.function.arguments"), TIDE_TEXT, {"</turn>"}),
        (template().replace("c.function.", "c."), TIDE_TEXT, {"</turn>"}),
        (
            NEXT_SPEAKER,
            '<user>When?<bot>⟦<call>tide {"port": "Oban"}</call><tool>⟧06:00<bot>⟦At six.<user>⟧',
            {"<tool>", "<user>"},
        ),
    ],
    ids=[
        "ordinary",
        "the last turn differs",
        "a line feed after each turn",
        "no generation prompt",
        "always a generation prompt",
        "the last turn ends differently",
        "content in parts",
        "arguments as text",
        "calls unwrapped",
        "the next speaker ends a turn",
    ],
)
def test_all_that_the_assistant_says_or_calls_is_a_target_with_the_end_of_its_turn(
    read, chat_template, expected, stops
):
    assert read([{"messages": TIDE}], chat_template=chat_template) == [expected]
    assert stop_tokens(read.corpus) == stops


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns]}


CALL_AS_TEXT = '{"name": "tide", "arguments": {"port": "Oban"}}'


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [TIDE[0], calling("tide", '{"port":"Oban"}'), *TIDE[2:]]},
        {"messages": [TIDE[0], assistant("", tool_calls=[json.loads(CALL_AS_TEXT)]), *TIDE[2:]]},
        {"messages": [TIDE[0], assistant("", tool_calls=f"[{CALL_AS_TEXT}]"), *TIDE[2:]]},
        {
            "messages": [
                TIDE[0],
                assistant(None, function_call={"name": "tide", "arguments": '{"port": "Oban"}'}),
                {"role": "function", "name": "tide", "content": "06:00"},
                TIDE[3],
            ]
        },
        {"messages": [user([{"type": "text", "text": "Wh"}, {"type": "text", "text": "en?"}]), *TIDE[1:]]},
        {"Messages": json.dumps(TIDE), "tools": None, "system": ""},
        sharegpt(("Human", "When?"), ("function_call", CALL_AS_TEXT), ("observation", "06:00"), ("chatgpt", "At six.")),
    ],
    ids=["arguments as text", "bare call", "calls as text", "function_call", "parts", "all as text", "sharegpt"],
)
def test_each_published_form_of_a_conversation_gives_the_same_row(read, record):
    assert read([record]) == [TIDE_TEXT]


def saved_by_datasets(method, on_mixed_types=None, **options):
    def save(records, path):
        import datasets

        getattr(datasets.Dataset.from_list(records, on_mixed_types=on_mixed_types), method)(str(path), **options)

    return save


def through_pandas(method, **options):
    """pandas reads Parquet's lists as NumPy arrays, and writes those in a way of their own."""

    def save(records, path):
        getattr(pyarrow.Table.from_pylist(records).to_pandas(), method)(path, **options)

    return save


SAVERS = {
    "arrow.parquet": lambda records, path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path),
    "pandas.csv": lambda records, path: pandas.DataFrame(records).to_csv(path),
    "numpy.csv": through_pandas("to_csv", index=False),
    "pandas.json": through_pandas("to_json"),
    "pandas.feather": through_pandas("to_feather"),
    "datasets.parquet": saved_by_datasets("to_parquet"),
    "json features.parquet": saved_by_datasets("to_parquet", "use_json"),
    "json features.jsonl": saved_by_datasets("to_json", "use_json"),
    "json features.csv": saved_by_datasets("to_csv", "use_json"),
    "json features on disk": saved_by_datasets("save_to_disk", "use_json"),
    "datasets.jsonl": saved_by_datasets("to_json"),
    "datasets.json": saved_by_datasets("to_json", lines=False),
    "datasets.csv": saved_by_datasets("to_csv"),
    "on disk": saved_by_datasets("save_to_disk"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_tool_calls_read_the_same_from_each_program_that_saves_them(tmp_path, read, name):
    records = [
        {"messages": TIDE, "tools": [tool("tide", "port")]},
        {"messages": [user('It\'s "é"\n'), calling("bus", {"stops": ["a", "b"]})], "tools": [tool("bus", "stops")]},
    ]
    SAVERS[name](records, tmp_path / name)
    assert read(tmp_path / name) == [
        'tide({"port": "text"});' + TIDE_TEXT,
        'bus({"stops": "text"});<turn>user:It\'s "é"\n</turn>'
        '<turn>assistant:⟦<call>bus {"stops": ["a", "b"]}</call></turn>⟧',
    ]


def test_messages_that_datasets_stores_inside_out_are_read(read):
    record = {"messages": {"role": ["user", "assistant"], "content": ["a", "b"]}}
    assert read([record]) == ["<turn>user:a</turn><turn>assistant:⟦b</turn>⟧"]


def test_a_null_argument_that_the_file_means_is_kept(read):
    (text,) = read([{"messages": [user("a"), calling("tide", {"port": None})]}])
    assert '⟦<call>tide {"port": null}</call></turn>⟧' in text


def test_tools_are_wrapped_for_a_template_that_needs_it(read):
    assert read([{"messages": TIDE, "functions": [tool("tide")["function"]]}]) == ["tide({});" + TIDE_TEXT]


@pytest.mark.parametrize("opt_out", [{"weight": 0}, {"weight": 0.0}, {"loss": False}])
@pytest.mark.parametrize("tokenizer", [{}, {"tokenizer": "bytes"}], ids=["template", "none"])
def test_a_turn_of_weight_zero_is_context(read, opt_out, tokenizer):
    (text,) = read(
        [{"messages": [user("a"), assistant("no", **opt_out), user("c"), assistant("yes", weight=1)]}], **tokenizer
    )
    context, target = text.split("⟦")
    assert "no" in context and target.startswith("yes<")


def test_an_empty_answer_still_teaches_the_end_of_its_turn(read):
    assert read([{"messages": [user("a"), assistant(""), user("a"), assistant("a")]}]) == [
        "<turn>user:a</turn><turn>assistant:⟦</turn>⟧<turn>user:a</turn><turn>assistant:⟦a</turn>⟧"
    ]


def test_reasoning_that_the_template_drops_from_earlier_turns_is_counted(read, caplog):
    body = (
        "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    )
    messages = [user("a"), assistant("b", reasoning_content="hm"), user("c"), assistant("d", reasoning_content="so")]
    assert read([{"messages": messages}], chat_template=template(body)) == [
        "<turn>user:a</turn><turn>assistant:⟦b</turn>⟧<turn>user:c</turn><turn>assistant:⟦<think>so</think>d</turn>⟧"
    ]
    assert "1 of 1 rows have reasoning in an earlier turn" in caplog.text


SYSTEM = {"role": "system", "content": "Be brief."}
NO_SYSTEM = template(only="m.role != 'system'")
TWO_CALLS = assistant("", tool_calls=TIDE[1]["tool_calls"] * 2)


@pytest.mark.parametrize(
    "record, chat_template, named",
    [
        ({"messages": TIDE}, template("{{ m.content }}"), "leaves out the tool call in message 2"),
        (
            {"messages": [user("a"), TWO_CALLS]},
            template().replace("or [] %}<call>", "and m.tool_calls[:1] %}"),
            "call 2",
        ),
        ({"messages": TIDE}, template(only="m.role != 'tool'"), r"'06:00' of message 3 \('tool'\)"),
        ({"messages": [SYSTEM, *TWO_TURNS]}, NO_SYSTEM, r"message 1 \('system'\)"),
        ({"messages": TWO_TURNS, "system": "Be brief."}, NO_SYSTEM, "the column 'system'"),
        ({"messages": TWO_TURNS, "tools": [tool("tide")]}, template(start=""), "the column 'tools'"),
        ({"messages": TWO_TURNS, "documents": [{"text": "x"}]}, None, "the column 'documents'"),
        ({"messages": TWO_TURNS, "input": "3 or 8"}, None, "the column 'input'"),
        ({"prompt": TWO_TURNS[:1], "completion": TWO_TURNS[1:2], "input": "3 or 8"}, None, "the column 'input'"),
        ({"prompt": "a", "completion": "b", "tools": [tool("tide")]}, None, "the column 'tools'"),
        ({"instruction": "a", "input": "b", "context": "3 or 8", "output": "c"}, None, "the column 'context'"),
        ({"messages": [user("a"), assistant("b", reasoning_content="hm")]}, None, "'reasoning_content' of message 2"),
        (
            {"messages": [user("a"), assistant("<think>hm</think>b")]},
            template("{{ m.content.split('</think>')[-1] }}"),
            "message 2",
        ),
        ({"messages": [user([{"type": "image"}]), assistant("b")]}, None, "content of message 1"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, None, "weight 0.5"),
        ({"messages": [user("a"), calling("tide", '{"port": ')]}, None, "arguments.*not valid JSON"),
        ({"messages": TWO_TURNS}, "{{ raise_exception('No ' ~ messages[0].role) }}", "refuses these messages: No user"),
    ],
    ids=range(17),
)
def test_what_would_not_reach_the_model_is_refused_by_name(read, record, chat_template, named):
    with pytest.raises(ColoError, match=f"line 1: .*{named}"):
        read([record], chat_template=chat_template)


def test_a_tool_call_needs_a_template(read):
    with pytest.raises(ColoError, match=r"'tool_calls' of message 2.*data\.chat_template"):
        read([{"messages": TIDE}], tokenizer="bytes")


def test_a_column_may_be_ignored_or_may_repeat_the_messages(read):
    expected = ["<turn>user:Add 3 and 8</turn><turn>assistant:⟦b</turn>⟧"]
    messages = [user("Add 3 and 8"), assistant("b")]
    assert read([{"messages": messages, "instruction": "Add", "input": "3  and 8"}]) == expected
    assert read([{"messages": messages, "Input": "x", "system": "y"}], ignore_columns=["input", "System"]) == expected


ALPACA = {"instruction": "Name the larger.", "input": "3 or 8", "output": "Eight"}
ASKED = "<turn>user:Name the larger.\n\n3 or 8</turn><turn>assistant:⟦Eight</turn>⟧"


@pytest.mark.parametrize(
    "record, settings, expected",
    [
        (ALPACA, {}, ASKED),
        (ALPACA | {"input": None}, {}, ASKED.replace("\n\n3 or 8", "")),
        ({"instruction": "Name the larger.", "context": "3 or 8", "response": "Eight"}, {}, ASKED),
        (
            ALPACA | {"system": "Be brief.", "history": [["a", "b"]]},
            {},
            "<turn>system:Be brief.</turn><turn>user:a</turn><turn>assistant:⟦b</turn>⟧" + ASKED,
        ),
        (
            ALPACA,
            {"prompt_column": "instruction", "completion_column": "output"},
            "<s>Name the larger.\n\n3 or 8⟦Eight</s>⟧",
        ),
        (ALPACA, {"prompt_column": "input", "completion_column": "output"}, "<s>Name the larger.\n\n3 or 8⟦Eight</s>⟧"),
        ({"prompt": "Add 3 or 8: ", "input": "3 or 8", "completion": "x"}, {}, "<s>Add 3 or 8: ⟦x</s>⟧"),
        ({"system": "Be brief.", "prompt": "a", "completion": "b"}, {}, "<s>Be brief.\n\na⟦b</s>⟧"),
        ({"prompt": "Name the larger.\n\n3 or 8", "completion": "Eight"}, {"chat_template": "model"}, ASKED),
    ],
    ids=range(9),
)
def test_every_part_of_an_instruction_reaches_the_model(read, record, settings, expected):
    assert read([record], **settings) == [expected]


@pytest.mark.parametrize("more", [{}, {"source": "a web site"}, {"text": "all in one"}])
def test_seq2seq_reads_an_instruction_with_its_input(tmp_path, more):
    records = [ALPACA | more, ALPACA | more | {"input": ""}]
    batch = epoch(load(write_jsonl(tmp_path / "a.jsonl", records), Seq2Seq()))
    sources = [bytes(index for index in row if index < 253).decode() for row in batch["input_ids"].tolist()]
    assert sources == ["Name the larger.\n\n3 or 8", "Name the larger."]


def test_a_text_column_that_lacks_the_instruction_beside_it_is_pointed_out(tmp_path, read, caplog):
    load(write_jsonl(tmp_path / "a.jsonl", [ALPACA | {"text": "Name the larger. 3 or 8: Eight"}]))
    assert "not in their 'text'" not in caplog.text
    load(write_jsonl(tmp_path / "a.jsonl", [ALPACA | {"text": "3 or 8"}]))
    assert "not in their 'text'" in caplog.text and "line 1 ('instruction')" in caplog.text
    assert read([ALPACA | {"text": "3 or 8"}], ignore_columns=["text"]) == [ASKED]


def test_a_table_may_mix_conversations_and_completions(tmp_path, read):
    records = [{"messages": TIDE}, {"prompt": "a", "completion": "b"}]
    pandas.DataFrame(records).to_csv(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv") == [TIDE_TEXT, "<s>a⟦b</s>⟧"]


@pytest.mark.parametrize("tokenizer", ["bytes", "chars"])
def test_a_template_may_be_a_file_or_another_tokenizers(tmp_path, read, tokenizer_folder, tokenizer):
    (tmp_path / "a.jinja").write_bytes(template().encode("utf-8-sig"))
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": template()}))
    for given in (tmp_path / "a.jinja", tmp_path / "a.json", tokenizer_folder):
        assert read([{"messages": TIDE}], tokenizer=tokenizer, chat_template=str(given)) == [TIDE_TEXT]
        assert read.corpus.encoding.tokenizer.as_transformers().chat_template == template()


def test_an_edited_template_rebuilds_the_cache(tmp_path, read):
    for end in ("</turn>", "<stop>"):
        (tmp_path / "a.jinja").write_text(template(end=end))
        rows = read([{"messages": TIDE}], tokenizer="bytes", chat_template=str(tmp_path / "a.jinja"))
        assert rows == [TIDE_TEXT.replace("</turn>", end)]


def test_a_template_that_cannot_be_used_is_refused(tmp_path, read):
    with pytest.raises(ColoError, match="gives no chat template"):
        read([{"messages": TIDE}], chat_template=str(tmp_path / "missing.jinja"))
    with pytest.raises(ColoError, match="bytes has none"):
        read([{"messages": TIDE}], tokenizer="bytes", chat_template="model")
    with pytest.raises(ColoError, match=r"no use for data\.chat_template"):
        read([{"text": "a", "label": 0}], task=TextClassification(), chat_template="model")
