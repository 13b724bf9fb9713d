"""Small chat templates, written for the tests. Each has the habits of one family of models, and none of its wording."""

_ASK = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
_TOOLS = "{% if tools %}<|system|>tools={{ tools | tojson }}<|end|>{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
)

QWEN_2_5 = (
    _TOOLS + "{% for m in messages if m.role != 'developer' %}"
    "{% if m.role == 'tool' %}<|user|><result>{{ m.content }}</result>"
    "{% else %}<|{{ m.role }}|>{{ m.content }}" + _CALLS + "{% endif %}<|end|>{% endfor %}" + _ASK
)
"""It passes over roles that it does not know, and over `reasoning_content`."""

QWEN_3_5 = (
    _TOOLS + "{% set seen = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'developer' %}{{ raise_exception('Unknown role') }}{% endif %}"
    "{% set parts = m.content.split('</think>') %}<|{{ m.role | replace('tool', 'user') }}|>"
    "{% if m.role == 'assistant' and loop.index > seen.question %}<think>"
    "{{ m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') }}</think>{% endif %}"
    "{{ parts[-1] | trim }}{% for c in m.tool_calls or [] %}<tool {{ c.function.name }}"
    "{% for key, value in c.function.arguments | items %} {{ key }}={{ value }}{% endfor %}>{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|><think>{% endif %}"
)
"""Only the turns after the last question have reasoning, and a prompt opens it. Arguments must be an object."""

LLAMA_3 = (
    _TOOLS
    + "{% for m in messages %}<|{{ m.role }}|>{% if 'tool_calls' in m %}"
    + _CALLS
    + "{% elif m.role == 'tool' %}"
    "{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}<|end|>{% endfor %}" + _ASK
)
"""It writes any role, and drops the text beside a tool call."""

GEMMA_3 = (
    "{% set head = messages[0].content + ' / ' if messages[0].role == 'system' else '' %}"
    "{% for m in messages[1 if head else 0:] %}"
    "{% if (m.role == 'user') == (loop.index is even) %}{{ raise_exception('Roles must take turns') }}{% endif %}"
    "<|{{ m.role }}|>{{ head if loop.first }}{{ m.content | trim }}<|end|>{% endfor %}" + _ASK
)
"""The system prompt joins the first question, and there are no tools."""

PHI = (
    "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}<|{{ m.role }}|>{{ m.content }}<|end|>"
    "{% endfor %}{{ '<|assistant|>' if add_generation_prompt else eos_token }}"
)
"""It knows three roles, and no tools."""

MISTRAL = (
    "{% set last = messages | selectattr('role', '==', 'user') | list | last %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "{% if tools and m is sameas last %}[TOOLS]{{ tools | tojson }}{% endif %}"
    "[Q]{{ messages[0].content + ' / ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/Q]"
    "{% elif m.role == 'assistant' %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{% if c.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}"
    "[CALL {{ c.id }}]{{ c.function | tojson }}{% endfor %}</s>"
    "{% elif m.role == 'tool' %}[RESULT {{ m.tool_call_id }}]{{ m.content }}[/RESULT]"
    "{% else %}{{ raise_exception('Unknown role') }}{% endif %}{% endfor %}"
)
"""Tools stand before the last question, and the system prompt within it, but only if no answer follows."""

DEEPSEEK = (
    "{% for m in messages if m.role != 'developer' %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls or [] %}{{ c.type + ' ' + c.function.name + c.function.arguments }}{% endfor %}"
    "{{ '</s>' if m.role == 'assistant' }}{% endfor %}{% if add_generation_prompt %}<|assistant|><think>{% endif %}"
)
"""It strips all reasoning, writes no list of tools, and takes arguments only as a string."""

FAMILIES = {
    "Qwen 2.5": QWEN_2_5,
    "Qwen 3.5": QWEN_3_5,
    "Llama 3": LLAMA_3,
    "Gemma 3": GEMMA_3,
    "Phi": PHI,
    "Mistral": MISTRAL,
    "DeepSeek": DEEPSEEK,
}
