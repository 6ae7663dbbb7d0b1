"""What a reward function is shown of a reply that has a thought.

TRL leaves the thought in the text, where a function that looks for the answer finds it. So a function gets the answer
alone, unless its code names the tags, and so means to check or to remove them itself.
"""

import re
from collections.abc import Callable
from typing import Any

from .._turns import Reply
from .mentions import mentions

_TAG = re.compile(r"</?think|think>|\Athink\Z")


def names_tags(function: Callable[..., Any]) -> bool:
    """Whether `<think>` is in a function's code, or in the constants and helpers that it uses."""
    return mentions(function, _TAG)


def tagged(reply: Reply) -> str:
    """All that the model wrote, but for the words of a thought that it never closed, which hold no answer."""
    is_open = reply.thought and "</think>" not in reply.whole
    return reply.whole.rpartition(reply.thought)[0] if is_open else reply.whole
