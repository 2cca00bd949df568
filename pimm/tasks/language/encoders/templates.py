"""Writes a run's settings into the source of its chat template, so that an export prompts as training did.

Each function takes Jinja source and returns it with a preamble, which changes the template's inputs and writes nothing.
"""

import re
from collections.abc import Mapping
from datetime import datetime

from pimm.utils.errors import ConfigError

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

# Calls and results are written as Hermes and Qwen write them, which inference servers know how to parse.
_CALLS_AS_TEXT = r"""{%- set extended = namespace(messages=[]) %}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {%- set written = namespace(lines=[message.content] if message.content else []) %}
        {%- for call in message.tool_calls %}
            {%- set function = call.function or call %}
            {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}
            {%- set object = '{"name": ' ~ (function.name | tojson) ~ ', "arguments": ' ~ arguments ~ '}' %}
            {%- set written.lines = written.lines + ['<tool_call>', object, '</tool_call>'] %}
        {%- endfor %}
        {%- set message = {'role': 'assistant', 'content': written.lines | join('\n')} %}
    {%- elif message.role == 'tool' %}
        {%- set response = '<tool_response>\n' ~ message.content ~ '\n</tool_response>' %}
        {%- if not loop.first and messages[loop.index0 - 1].role == 'tool' %}
            {%- set response = extended.messages[-1].content ~ '\n' ~ response %}
            {%- set extended.messages = extended.messages[:-1] %}
        {%- endif %}
        {%- set message = {'role': 'user', 'content': response} %}
    {%- endif %}
    {%- set extended.messages = extended.messages + [message] %}
{%- endfor %}
{%- set messages = extended.messages %}"""

_TOOLS_AS_SYSTEM = r"""{%- if tools %}
    {%- set listing = 'You can call these tools:\n<tools>\n' ~ (tools | map('tojson') | join('\n')) ~ '\n</tools>' %}
    {%- if messages[0].role == 'system' %}
        {%- set listing = messages[0].content ~ '\n\n' ~ listing %}
        {%- set messages = messages[1:] %}
    {%- endif %}
    {%- set messages = [{'role': 'system', 'content': listing}] + messages %}
    {%- set tools = none %}
{%- endif %}"""

_SYSTEM_AS_USER = r"""{%- if messages[0].role == 'system' and messages[1] and messages[1].role == 'user' %}
    {%- set question = messages[0].content ~ '\n\n' ~ messages[1].content %}
    {%- set messages = [{'role': 'user', 'content': question}] + messages[2:] %}
{%- endif %}"""


def with_calls_as_text(source: str) -> str:
    """Tool calls become text of the assistant, and their results text of the user."""
    return _with_preamble(_CALLS_AS_TEXT, source)


def with_tools_as_system(source: str) -> str:
    """The tools are listed in the system message."""
    return _with_preamble(_TOOLS_AS_SYSTEM, source)


def with_system_as_user(source: str) -> str:
    """The system message opens the first question."""
    return _with_preamble(_SYSTEM_AS_USER, source)


def with_default_system(source: str, content: object) -> str:
    """A chat without a system message gets one with this content."""
    preamble = (
        "{%- if not (messages | selectattr('role', 'equalto', 'system') | list) %}\n"
        f"    {{%- set messages = [{{'role': 'system', 'content': {content!r} }}] + messages %}}\n"
        "{%- endif %}"
    )
    return _with_preamble(preamble, source)


def with_defaults(source: str, variables: Mapping[str, object]) -> str:
    """Each of these variables has its value, unless the caller gives another."""
    for name, value in variables.items():
        source = _with_preamble(f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}", source)
    return source


def writes_date(source: str) -> bool:
    return "strftime_now(" in source


def with_date(source: str, date: str) -> str:
    """Today is always `date`."""
    day = datetime.fromisoformat(date)
    fixed = _TODAY.sub(lambda call: repr(day.strftime(call[2])), source)
    if writes_date(fixed):
        raise ConfigError(
            "The chat template computes its date format, so the date cannot be fixed for the run. "
            "Set multimodal_sample_config.chat_template to one that calls strftime_now with a plain string."
        )
    return fixed


def plain_template(stop: str, has_start_token: bool) -> str:
    """The template that writes `USER: ... ASSISTANT: ...`, for a tokenizer that has none."""
    start = "{{ bos_token }}" if has_start_token else ""
    return (
        start + "{% for m in messages %}"
        "{% if m.role != 'system' %}{{ m.role | upper }}: {% endif %}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else image_token ~ '\n' }}{% endfor %}{% endif %}"
        f"{{{{ {stop!r} if m.role == 'assistant' else ' ' }}}}"
        "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )


def _with_preamble(preamble: str, source: str) -> str:
    # The empty output keeps Jinja from trimming a line break that opens the source.
    return preamble + "\n{{- '' }}" + source
