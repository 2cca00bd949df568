import json

import pytest

from pimm.datasets.multimodal import ConversationSample, MultiModalTaskEncoder
from pimm.tasks.language.encoders.records import parse_record
from tests.tasks.language.language import CHATML, hf_tokenizer
from tests.tasks.language.pretrained import downloaded

# Writes tools, calls and reasoning, and keeps the reasoning of the turns after the last question only.
AGENT = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}"
    "{% endif %}{% endfor %}{% if tools %}[{{ tools | tojson }}]{% endif %}{{ mood }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.speaker }}\n"
    "{% if m.role == 'assistant' and loop.index0 > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}{{ ' ' if m.content }}<call>{{ call.function | tojson }}</call>"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FUNCTION = {"name": "add", "arguments": {"a": 1}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALL, CALLED = [{"type": "function", "function": FUNCTION}], f"<call>{json.dumps(FUNCTION)}</call>"


def user(content="hi", **fields):
    return dict(role="user", content=content, **fields)


def answer(content="yo", **fields):
    return dict(role="assistant", content=content, **fields)


def encode(tokenizer, sample, **config):
    """The ids with the last one put back, and the supervised text."""
    sample = ConversationSample(messages=sample) if isinstance(sample, list) else sample
    output = MultiModalTaskEncoder(tokenizer, multimodal_sample_config=config).prepare(sample)
    return output.tokens.tolist(), tokenizer.decode(output.labels[output.labels >= 0])


def test_every_field_reaches_the_template_and_whole_turns_are_supervised(caplog):
    tokenizer = hf_tokenizer(AGENT)
    messages = [
        user(speaker="-one"),
        answer("", tool_calls=CALL),
        dict(role="tool", content="1"),
        answer("one"),
        user(),
        answer("wait", reasoning_content="hm", tool_calls=CALL),
        dict(role="tool", content="2"),
        answer("two", reasoning_content="so"),
    ]
    record = dict(messages=messages, tools=TOOLS, chat_template_kwargs=dict(mood="calm"))
    ids, trained = encode(tokenizer, parse_record(record, "", "<image>", None))
    assert ids == tokenizer.apply_chat_template(messages, tools=TOOLS, mood="calm", return_dict=False)[:-1]
    turns = [CALLED, "one", f"<think>hm</think>wait {CALLED}", "<think>so</think>two", ""]
    assert trained == "<|im_end|>".join(turns) and not caplog.text


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML.partition("{% if add")[0], "yo<|im_end|>ho<|im_end|>"),
        (CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif"), "yo<|im_end|>ho<|im_end|>"),
        (CHATML.replace("<|im_end|>", "[END]"), "yo[END]ho[END]"),
        (CHATML + "{{ '' if add_generation_prompt else eos_token }}", "yo<|im_end|>ho<|im_end|>"),
        (
            "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.revindex < 3 }}"
            "{{ m.content }}]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
            "yo</s>ho</s>",
        ),
    ],
    ids=["no generation prompt", "a prompt that opens a thought", "a plain stop", "a final token", "a moving system"],
)
def test_turns_are_found_under_templates_of_every_habit(template, expected, caplog):
    messages = [dict(role="system", content="be brief"), user(), answer(), user(), answer("ho")]
    assert encode(hf_tokenizer(template), messages)[1] == expected and not caplog.text


def test_a_turn_without_a_stop_token_is_warned_of_or_given_one(caplog):
    tokenizer = hf_tokenizer(CHATML.replace("<|im_end|>", ""))
    assert encode(tokenizer, [user(), answer()] * 2, stop_string="</s>")[1] == "yo</s>yo</s>" and not caplog.text
    assert encode(tokenizer, [user(), answer()])[1] == "yo" and "no stop token" in caplog.text


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        (dict(messages=[dict(role="developer", content="in French"), user(), answer()]), "a message of the developer"),
        (dict(messages=[user(), answer(thinking="hm")]), "a message's thinking"),
        (dict(messages=[user(), answer(tool_calls=CALL)]), "a message's tool_calls"),
        (dict(messages=[user(), answer()], tools=TOOLS), "the tools"),
        (dict(messages=[user(), answer()], chat_template_kwargs=dict(mood=1)), "no variable 'mood'"),
    ],
)
def test_what_the_template_drops_is_warned_of_once(fields, warning, caplog):
    encoder = MultiModalTaskEncoder(hf_tokenizer(CHATML.replace("in messages", "in messages if m.role[0] != 'd'")))
    encoder([ConversationSample(__key__="first", **fields), ConversationSample(**fields)])
    assert len(caplog.records) == 1 and "'first'" in caplog.text and warning in caplog.text


def test_a_templates_date_can_be_fixed(caplog):
    tokenizer = hf_tokenizer("{{ strftime_now('%d %B %Y') }}" + CHATML)
    assert "01 March 2024" in tokenizer.decode(encode(tokenizer, [user(), answer()], date="2024-03-01")[0])
    assert not caplog.text and encode(tokenizer, [user(), answer()]) and "today's date" in caplog.text


SHAREGPT = [("human", "hi"), ("function_call", json.dumps(FUNCTION)), ("observation", "1"), ("gpt", "yo")]


@pytest.mark.parametrize(
    ("record", "seen", "trained"),
    [
        (dict(prompt="a cat", completion=" or a dog"), "<s>a cat or a dog", " or a dog</s>"),
        (dict(prompt=[user(), answer("no"), user()], completion=[answer()]), "no", "<think></think>yo<|im_end|>"),
        (dict(instruction="Add", input="1 2", output=3, text="x"), "Add\n\n1 2<", "<think></think>3<|im_end|>"),
        (
            dict(
                conversations=[{"from": a, "value": b} for a, b in SHAREGPT], tools=json.dumps([TOOLS[0]["function"]])
            ),
            json.dumps(TOOLS),
            f"<think></think>{CALLED}<|im_end|><think></think>yo<|im_end|>",
        ),
        (dict(messages=[user("an <image> tag"), answer("\ud83d")]), "<image>", "<think></think>\ufffd<|im_end|>"),
    ],
    ids=["completion", "chat completion", "alpaca", "sharegpt", "text that stays text"],
)
def test_each_form_of_record_trains_on_its_answers(record, seen, trained):
    tokenizer = hf_tokenizer(AGENT)
    ids, supervised = encode(tokenizer, parse_record(record, "", "<image>", None))
    assert seen in tokenizer.decode(ids) and supervised == trained


@pytest.mark.parametrize("name", ["SmolLM2-135M-Instruct", "SmolVLM-256M-Instruct", "SmolLM3-3B"])
def test_real_tokenizers(name):
    encoder = MultiModalTaskEncoder(processor=downloaded(f"HuggingFaceTB/{name}"))
    messages = [dict(role="system", content="Be brief. /no_think"), user("Ça va?"), answer("Oui."), user(), answer()]
    sample = encoder.prepare(ConversationSample(messages=messages, tools=TOOLS))
    ids = encoder.processor.apply_chat_template(messages, tools=TOOLS, tokenize=True, return_dict=True)["input_ids"]
    assert sample.tokens.tolist() == (ids[0] if "VLM" in name else ids[:-1])
    trained = " Oui.<end_of_utterance> yo<end_of_utterance>" if "VLM" in name else "Oui.<|im_end|>yo<|im_end|>"
    assert encoder.tokenizer.decode(sample.labels[sample.labels >= 0]) == trained
