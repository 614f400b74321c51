import pytest

from qconvert.base.errors import Refusal
from qconvert.inputs.tokenizer.template import render

MESSAGES = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": "<here>"}]
BIG = "{% set big = 'x' * 500000 %}"


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join }}", "Où?"),
        ("{{ messages[1] | tojson }}", '{"role": "assistant", "content": "<here>"}'),
        ("{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n{{ m.role }}{% endfor %}\n", "user"),
        ("{% generation %}{{ messages[-1].content }}{% endgeneration %}", "<here>"),
        ("{% set n = namespace(s=0) %}{% for m in messages %}{% set n.s = loop.length %}{% endfor %}{{ n.s }}", "2"),
        ("{% macro twice(x) %}{{ x * 2 }}{% endmacro %}{{ twice('{:>3}'.format(1)) }}{{ '%02d' % 7 }}", "  1  107"),
        ("{{ tools is none }} {{ add_generation_prompt }} {{ bos_token }}", "True False <s>"),
    ],
)  # fmt: skip
def test_renders(template, prompt):
    assert render(template, MESSAGES, bos_token="<s>") == prompt


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% for i in range(99999) %}{% for j in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n) }}{% endmacro %}{{ f(1) }}",
        "{{ 'x' * 10 ** 12 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' | center(10 ** 12) }}",
        "{{ ['x'] | map('center', 10 ** 12) | list }}",
        "{{ 'x'.ljust(10 ** 12) }}",
        "{{ '{:>999999999999}'.format(1) }}",
        "{{ '{:>{}}'.format(1, '999999999999') }}",
        "{{ '%999999999999d' % 1 }}",
        "{{ '%*d' % (10 ** 12, 1) }}",
        "{{ '%0000000000000999999999999d' | format(1) }}",
        "{{ [1] | tojson(indent=10 ** 12) }}",
        "{{ [1] | batch(10 ** 12, 0) | list }}",
        "{% set n = namespace(s='x') %}{% for i in range(64) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s=[]) %}{% for i in range(64) %}{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s }}",
        "{% set n = namespace(s=3) %}{% for i in range(64) %}{% set n.s = n.s * n.s %}{% endfor %}",
        BIG + "{{ big.replace('x', big) }}",
        BIG + "{% set all %}{% for i in range(99999) %}{{ big }}{% endfor %}{% endset %}",
        "x" * 300_000,
    ],
    ids=lambda template: template[:70],
)
def test_stops_a_template_that_escapes_or_does_not_end(template):
    with pytest.raises(Refusal, match="template-unsafe"):
        render(template, MESSAGES)


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_a_faulty_template_is_refused_with_its_reason(template, reason):
    with pytest.raises(Refusal, match=f"template-failed.*{reason}"):
        render(template, MESSAGES)
