"""Chat templates of our own, and the released ones that llama.cpp's source carries."""

from tests.support.references import llama_source
from tests.support.tiny_tokenizers import GEMMA_CHAT

# Like the released one, it takes only turns that alternate.
GEMMA3 = (
    "{% for turn in messages if turn.role != 'system' %}{% if (turn.role == 'user') != (loop.index is odd) %}"
    "{{ raise_exception('turns must alternate') }}{% endif %}{% endfor %}"
) + GEMMA_CHAT

# Plain text and no BOS, with what would break a Modelfile or a Go template, and a system prompt that moves.
LOGBOOK = """\
{%- set orders = messages[0].content if messages[0].role == 'system' else 'Keep the log {{ tidy }} \\\\ \u200d.' %}
{{- 'LOG of ' ~ strftime_now('%B %d, %Y') ~ ' \"\"\"\\nFROM the bridge\\r\\n' }}
{%- for turn in messages if turn.role != 'system' %}
    {%- if turn.role == 'user' %}
        {{- ('Orders: ' ~ orders ~ '\\n' if loop.last else '') ~ '### Query\\n' ~ turn.content.rstrip() ~ '\\n\\n' }}
    {%- else %}
        {{- '### Entry\\n' ~ turn.content ~ ' [signed]\\n\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Entry\\n' }}{% endif %}"""

# Its own tags for thinking and for tools, which it declares as an indented list.
RADIO = """\
{{- '<channel open>' }}
{%- if tools %}{{ '\\nGear:\\n' ~ tools | map(attribute='function') | list | tojson(indent=2) }}{% endif %}
{%- for turn in messages %}
    {{- '\\n' ~ {'system': 'BASE', 'user': 'SHIP', 'assistant': 'SHORE', 'tool': 'GEAR'}[turn.role] ~ '> ' }}
    {%- if turn.reasoning_content %}{{ '<ponder>' ~ turn.reasoning_content | trim ~ '</ponder>' }}{% endif %}
    {{- (turn.name ~ '=' if turn.role == 'tool' else '') ~ turn.content }}
    {%- for call in turn.tool_calls or [] %}
        {{- '<use>' ~ call.function | tojson(separators=(',', ':')) ~ '</use>' }}
    {%- endfor %}
    {{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '\\nSHORE> ' ~ ('<ponder></ponder>' if enable_thinking is false else '') }}
{%- endif %}"""


def text_of(template):
    """A template's text, given that or a released template's name."""
    if "{" in template:
        return template
    return (llama_source() / "models" / "templates" / f"{template}.jinja").read_text("utf-8")
