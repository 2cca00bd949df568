"""Chats under templates that have the traits of real ones."""

import json
from pathlib import Path

import pytest

from pimm.datasets.multimodal import ConversationSample, MultiModalTaskEncoder
from pimm.tasks.language.encoders.joining import split_sequences
from pimm.tasks.language.encoders.records import parse_record
from pimm.utils.errors import ConfigError
from pimm.utils.records import recording
from tests.tasks.language.language import CHATML, hf_tokenizer
from tests.tasks.language.pretrained import downloaded

PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
# Writes tools, calls and reasoning, and keeps the reasoning of the turns after the last question only.
AGENT = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}"
    "{% endif %}{% endfor %}{% if tools %}[{{ tools | tojson }}]{% endif %}{{ mood }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.speaker }}\n"
    "{% if m.role == 'assistant' and loop.index0 > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}{{ ' ' if m.content }}<call>{{ call.function | tojson }}</call>"
    "{% endfor %}<|im_end|>\n{% endfor %}" + PROMPT
)
FUNCTION = {"name": "add", "arguments": {"city": "Oslo"}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALL = [{"type": "function", "function": FUNCTION}]
CALLED = f"<call>{json.dumps(FUNCTION)}</call>"
SYSTEM = dict(role="system", content="be brief")
RESULT = dict(role="tool", content="twelve")
END = "<|im_end|>"


def user(content="hi", **fields):
    return dict(role="user", content=content, **fields)


def answer(content="yo", **fields):
    return dict(role="assistant", content=content, **fields)


def writing(body):
    """ChatML with `body` in place of a message's content."""
    return CHATML.replace("{{ m.content | trim }}", body)


def calling(call):
    return writing("{{ m.content }}{% for c in m.tool_calls %}" + call + "{% endfor %}")


def encode(template, record, **config):
    """Each sequence as (its text before the last answer's end, its supervised text)."""
    tokenizer = hf_tokenizer(template) if isinstance(template, str | dict | None) else template
    record = dict(messages=record) if isinstance(record, list) else record
    encoder = MultiModalTaskEncoder(tokenizer, multimodal_sample_config=config)
    sequences = split_sequences(encoder.prepare(parse_record(record, "the-key", "<image>", None)))
    return [(tokenizer.decode(s.tokens), tokenizer.decode(s.labels[s.labels >= 0])) for s in sequences]


def trained(template, record, **config):
    return [supervised for _, supervised in encode(template, record, **config)]


def test_each_turn_is_trained_on_exactly_the_prompt_that_the_model_will_see():
    messages = [
        user(speaker="-one"),
        answer("", reasoning_content="ask", tool_calls=CALL),
        RESULT,
        answer("one", reasoning_content="got it"),
        user(),
        answer("<think>so</think>two"),
    ]
    sequences = encode(AGENT, dict(messages=messages, tools=TOOLS, chat_template_kwargs=dict(mood="calm")))
    assert [supervised for _, supervised in sequences] == [
        f"<think>ask</think>{CALLED}{END}<think>got it</think>one{END}",
        f"<think>so</think>two{END}",
    ]
    options = dict(tools=TOOLS, mood="calm", tokenize=False, add_generation_prompt=True)
    for (text, _), turn in zip(sequences, (3, 5), strict=True):
        assert text.startswith(hf_tokenizer(AGENT).apply_chat_template(messages[:turn], **options))


MOVING_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
HABITS = {
    "plain": (CHATML, [f"yo{END}ho{END}"]),
    "no generation prompt": (
        CHATML.replace(PROMPT, ""),
        [f"<|im_start|>assistant\nyo{END}<|im_start|>assistant\nho{END}"],
    ),
    "always a prompt": (CHATML.replace(PROMPT, "<|im_start|>assistant\n{{ '' }}"), [f"yo{END}ho{END}"]),
    "a prompt that opens a thought": (
        CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif"),
        [f"\n</think>\n\nyo{END}", f"\n</think>\n\nho{END}"],
    ),
    "a plain stop": (CHATML.replace(END, "[END]"), ["yo[END]ho[END]"]),
    "a marker before the stop": (CHATML.replace(END, END + "</s>"), [f"yo{END}</s>ho{END}</s>"]),
    "a final token": (CHATML + "{{ '' if add_generation_prompt else eos_token }}", [f"yo{END}ho{END}"]),
    "another last stop": (
        CHATML.replace(END, "{{ '</s>' if loop.last and m.role[0] == 'a' else '<|im_end|>' }}"),
        ["yo</s>", "ho</s>"],
    ),
    "no stop": (CHATML.replace(END, ""), ["yo</s>", "ho</s>"]),
    "a system message in the last question": (MOVING_SYSTEM, ["yo</s>", "ho</s>"]),
}


@pytest.mark.parametrize("habit", HABITS)
def test_answers_and_their_real_stop_are_found_under_templates_of_every_habit(habit):
    template, expected = HABITS[habit]
    sequences = encode(template, [SYSTEM, user(), answer(), user(), answer("ho")])
    assert [supervised for _, supervised in sequences] == expected
    assert all(text.count("be brief") == 1 for text, _ in sequences)


def test_the_next_roles_marker_is_the_stop_where_generation_stops_there():
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}"
    )
    tokenizer = hf_tokenizer(template + "{% endfor %}{% endfor %}{{ '<assistant>' if add_generation_prompt }}")
    tokenizer.generation_stops = ["<tool>", "<user>"]
    messages = [user(), answer("", tool_calls=CALL), RESULT, answer()]
    assert trained(tokenizer, messages) == [f"{json.dumps(FUNCTION)}<tool>yo<user>"]


@pytest.mark.parametrize(
    "arguments", [FUNCTION["arguments"], json.dumps(FUNCTION["arguments"])], ids=["object", "text"]
)
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("{{ c.function.arguments | tojson }}", '{"city": "Oslo"}'),
        ("{{ c.function.arguments }}", '{"city": "Oslo"}'),
        ("{{ '(' + c.function.arguments + ')' }}", '({"city": "Oslo"})'),
        ("{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}", "city=Oslo"),
        ("{{ raise_exception('id') if c.id | length != 9 }}{{ c.function.arguments.values() | join }}", "Oslo"),
    ],
)
def test_arguments_reach_each_template_in_the_form_that_it_takes(call, expected, arguments):
    template = calling("{{ c.function.name }} " + call)
    for fields in (
        dict(tool_calls=[dict(function=dict(name="add", arguments=arguments))]),
        dict(function_call=dict(name="add", arguments=arguments)),
    ):
        assert trained(template, [user(), answer(None, **fields), RESULT, answer()]) == [f"add {expected}{END}yo{END}"]


def test_a_template_that_names_no_tool_serves_chats_with_only_one():
    template = calling("{{ c.function.arguments | tojson }}")
    chat = [user(), answer("", tool_calls=CALL)]
    assert trained(template, chat) == [f'{{"city": "Oslo"}}{END}']
    other = answer("", tool_calls=[dict(function=dict(name="subtract", arguments={}))])
    with pytest.raises(ValueError, match="leaves out a tool call"):
        trained(template, [*chat, RESULT, other])


@pytest.mark.parametrize(
    "message", [answer("<think>\nhm\n</think>\n\nyo"), answer(thinking="hm")], ids=["inline", "field"]
)
def test_reasoning_is_trained_although_the_template_cuts_it_from_every_answer(message):
    template = writing("{{ m.content.split('</think>')[-1] }}").replace(
        "assistant\n{% endif", "assistant\n<think>\n{% endif"
    )
    sequences = encode(template, [user(), message, user(), message])
    assert [supervised for _, supervised in sequences] == [f"hm\n</think>\n\nyo{END}"] * 2
    assert [text.count("<think>") for text, _ in sequences] == [1, 1]


def test_start_and_stop_tokens_stand_once():
    assert trained(CHATML, [user(), answer(f"yo{END}")]) == [f"yo{END}"]
    assert encode(None, dict(text="<s>a cat</s>")) == [("<s>a cat", "a cat</s>")]
    assert encode("{{ bos_token }}" + CHATML, [user(), answer()])[0][0].count("<s>") == 1


def test_an_answer_may_open_the_chat():
    assert trained(CHATML, [answer("hello"), user(), answer()]) == [f"hello{END}yo{END}"]


NO_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")
TWO_CALLS = [*CALL, dict(function=dict(name="add", arguments=dict(city="Bergen")))]
THINKING_OFF = AGENT.replace("assistant\n{% endif", "assistant\n<think></think>{% endif")


@pytest.mark.parametrize(
    ("template", "record", "problem"),
    [
        (NO_SYSTEM, [SYSTEM, user(), answer()], "leaves out message 0, of the system.*extend_template"),
        (CHATML, [user(), answer(thinking="hm")], "leaves out the reasoning of message 1"),
        (CHATML, [user(), answer(tool_calls=CALL)], "cannot write tool calls"),
        (CHATML, dict(messages=[user(), answer()], tools=TOOLS), "leaves out the tool 'add'"),
        (CHATML, dict(messages=[user(), answer()], chat_template_kwargs=dict(mood=1)), "no variable 'mood'"),
        (calling("{{ c.function | tojson if loop.first }}"), [user(), answer(tool_calls=TWO_CALLS)], "a tool call of"),
        (
            writing("{{ m.tool_calls | tojson if m.tool_calls else m.content }}"),
            [user(), answer(tool_calls=CALL)],
            "beside",
        ),
        (writing("{{ m.content.split('|')[-1] }}"), [user(), answer("cut|kept")], "leaves out text of message 1"),
        (THINKING_OFF, [user(), answer(thinking="hm")], "turns thinking off"),
        ("{{ raise_exception('roles must alternate') }}", [user(), answer()], "roles must alternate"),
        (None, [user(), answer(tool_calls=CALL)], "only a chat template can write"),
    ],
)
def test_a_chat_that_would_lose_anything_is_refused_with_its_name(template, record, problem):
    with pytest.raises(ValueError, match=f"(?s){problem}.*the-key"):
        encode(template, record)


def test_an_extended_template_writes_tools_system_and_reasoning_and_is_exported_so():
    import transformers

    messages = [SYSTEM, user(), answer("wait", tool_calls=TWO_CALLS), RESULT, RESULT, answer(thinking="hm")]
    [(text, supervised)] = encode(NO_SYSTEM, dict(messages=messages, tools=TOOLS), extend_template=True)
    calls = [f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>" for call in TWO_CALLS]
    assert supervised == "\n".join(["wait", *calls]) + f"{END}<think>\nhm\n</think>\n\nyo{END}"
    assert text.count("<tool_response>\ntwelve") == 2 and "be brief" in text and json.dumps(TOOLS[0]) in text
    MultiModalTaskEncoder(hf_tokenizer(NO_SYSTEM), multimodal_sample_config=dict(extend_template=True)).save_pretrained(
        Path("saved")
    )
    exported = transformers.AutoTokenizer.from_pretrained("saved")
    assert text.startswith(
        exported.apply_chat_template(messages[:5], tools=TOOLS, tokenize=False, add_generation_prompt=True)
    )
    assert encode(NO_SYSTEM, [user(), answer()], extend_template=True) == encode(NO_SYSTEM, [user(), answer()])


@pytest.mark.parametrize(
    "template", ["{{ mood }}{{ strftime_now('%d %B %Y') }}" + CHATML, None], ids=["template", "none"]
)
def test_the_exported_template_prompts_as_training_did(template):
    import transformers

    config = dict(system='It\'s "brief".\n') | (
        dict(date="2024-03-01", chat_template_kwargs=dict(mood="calm")) if template else {}
    )
    [(text, _)] = encode(template, [user(), answer()], **config)
    MultiModalTaskEncoder(hf_tokenizer(template), multimodal_sample_config=config).save_pretrained(Path("saved"))
    exported = transformers.AutoTokenizer.from_pretrained("saved")
    prompt = exported.apply_chat_template([user()], tokenize=False, add_generation_prompt=True)
    assert text.startswith(prompt) and config["system"].strip() in prompt
    assert template is None or prompt.startswith("calm01 March 2024")
    assert "brief" not in exported.apply_chat_template([dict(role="system", content="x"), user()], tokenize=False)


def test_a_run_keeps_the_date_on_which_it_began():
    with recording({"chat_date": "2024-03-01"}):
        assert encode("{{ strftime_now('%d %B %Y') }}" + CHATML, [user(), answer()])[0][0].startswith("01 March 2024")


def test_named_templates_are_chosen_by_the_tools():
    templates = dict(default=CHATML, tool_use=AGENT)
    assert trained(templates, [user(), answer()]) == [f"yo{END}"]
    assert trained(templates, dict(messages=[user(), answer()], tools=TOOLS)) == [f"<think></think>yo{END}"]


def test_settings_without_effect_are_refused():
    with pytest.raises(ConfigError, match="sets 'mood', but the chat template has no such variable"):
        encode(CHATML, [user(), answer()], chat_template_kwargs=dict(mood=1))
    with pytest.raises(ConfigError, match="must be Jinja source"):
        encode(CHATML, [user(), answer()], chat_template="chatml.jinja")


SHAREGPT = [("human", "hi"), ("function_call", json.dumps(FUNCTION)), ("observation", "1"), ("gpt", "yo")]


@pytest.mark.parametrize(
    ("record", "seen", "supervised"),
    [
        (dict(prompt="a cat", completion=" or a dog"), "<s>a cat or a dog", " or a dog</s>"),
        (dict(prompt=[user(), answer("no"), user()], completion=[answer()]), "no", f"<think></think>yo{END}"),
        (dict(messages=[user(), answer("no", loss_weight=0), user(), answer()]), "no", f"<think></think>yo{END}"),
        (dict(instruction="Add", input="1 2", output=3, text="x"), "Add\n\n1 2<", f"<think></think>3{END}"),
        (
            dict(
                conversations=[{"from": a, "value": b} for a, b in SHAREGPT], tools=json.dumps([TOOLS[0]["function"]])
            ),
            json.dumps(TOOLS),
            f"<think></think>{CALLED}{END}<think></think>yo{END}",
        ),
        (dict(messages=[user("an <image> tag"), answer("\ud83d")]), "<image>", f"<think></think>\ufffd{END}"),
    ],
    ids=["completion", "chat completion", "loss_weight", "alpaca", "sharegpt", "text that stays text"],
)
def test_each_form_of_record_trains_on_its_answers(record, seen, supervised):
    [(text, found)] = encode(AGENT, record)
    assert seen in text and found == supervised


def test_bad_answers_are_never_trained_as_good_ones():
    with pytest.raises(ValueError, match="label false"):
        encode(CHATML, dict(prompt=[user()], completion=[answer()], label=False))
    with pytest.raises(ConfigError, match="--task preference"):
        encode(CHATML, dict(messages=[user()], chosen=answer(), rejected=answer("no")))
    chosen = [user(), answer()]
    assert trained(CHATML, dict(messages=chosen, chosen=chosen, rejected=[user(), answer("no")])) == [f"yo{END}"]


@pytest.mark.parametrize("name", ["SmolLM2-135M-Instruct", "SmolVLM-256M-Instruct", "SmolLM3-3B"])
def test_real_tokenizers(name):
    encoder = MultiModalTaskEncoder(processor=downloaded(f"HuggingFaceTB/{name}"))
    messages = [dict(role="system", content="Be brief. /no_think"), user("Ça va?"), answer("Oui."), user(), answer()]
    tools = TOOLS if name == "SmolLM3-3B" else []
    sample = encoder.prepare(ConversationSample(messages=messages, tools=tools))
    ids = encoder.processor.apply_chat_template(messages, tools=tools or None, tokenize=True, return_dict=True)[
        "input_ids"
    ]
    assert sample.tokens.tolist() == (ids[0] if "VLM" in name else ids[:-1])
    expected = " Oui.<end_of_utterance> yo<end_of_utterance>" if "VLM" in name else f"Oui.{END}yo{END}"
    assert encoder.tokenizer.decode(sample.labels[sample.labels >= 0]) == expected
