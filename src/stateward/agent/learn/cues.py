"""Counts kinds of phrasing, which a few hundred issues are too few to discover word by word.

No cue is tied to a label: training finds what, if anything, each one means in a repository.
Stored weights follow the order of these numbers, so a change here needs a new `FORMAT`.
"""

import re
from math import log1p

from stateward.agent.learn.text import prose


def _any_of(english: str, chinese: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{english})\b|{chinese}")


_CUES = (
    re.compile(r"\?"),
    _any_of(
        r"how (?:to|do|can|should|would|does)|what is|what's|why (?:is|does|do)|should i"
        r"|is (?:it|there|this)|can (?:i|we|you|someone|anyone)|does any",
        "如何|怎么|怎样|为什么|是否|吗",
    ),
    _any_of(
        r"question|help|wondering|confus\w+|understand|explain|advice|clarif\w+|doubt",
        "请问|请教|求助|疑问",
    ),
    _any_of(r"thanks?|please|hi|hello|sorry|appreciate\w*", "谢谢|感谢|你好|您好"),
    _any_of(r"i|my|me", "我(?!们)"),
    _any_of(
        r"i(?: am|'m) (?:trying|using|new|getting)|i tried|doing wrong|am i|i get|i got",
        "尝试|试了",
    ),
    _any_of(r"feature|enhancement|propos\w+|suggest\w*|request|rfc|idea|feat", "功能|建议|需求"),
    _any_of(
        r"add|adds|added|adding|support|allow|implement\w*|enable|provide|expose|introduce"
        r"|improve\w*|option|ability|new|optimi\w+|extend",
        "增加|添加|新增|支持|优化",
    ),
    _any_of(
        r"would be|would like|it'd be|could|nice|useful|great|helpful|consider|instead"
        r"|currently|better",
        "希望|能否|目前",
    ),
    _any_of(r"we|should|let's", "我们|应该"),
    _any_of(
        r"bug|regression|broken|breaks?|incorrect\w*|wrong|unexpected\w*|invalid|missing"
        r"|inconsistent",
        "不正确|缺陷|失效",
    ),
    _any_of(
        r"crash\w*|segfault|segmentation|leak|overflow|assert\w*|hangs?|freez\w+|race|deadlock"
        r"|abort\w*|panic|intermittent|flaky",
        "崩溃|闪退|卡死|泄漏",
    ),
    _any_of(r"errors?|fail\w*|exception|traceback|warning", "错误|报错|失败|异常"),
    _any_of(r"fix\w*", "修复"),
    _any_of(r"not|cannot|can't|doesn't|unable|won't|isn't|no longer", "无法|不能"),
    _any_of(r"reproduc\w+|repro|steps|expected|actual", "复现|重现|步骤|预期"),
    _any_of(r"install\w*|build\w*|compil\w+", "安装|编译|构建"),
)


def in_title(title: str) -> list[float]:
    return [float(bool(cue.search(title.lower()))) for cue in _CUES]


def in_prose(text: str) -> list[float]:
    return [log1p(len(cue.findall(text.lower()))) for cue in _CUES]


def layout(title: str, body: str) -> list[float]:
    """How the issue is written, whatever it says."""
    text = prose(body)
    sizes = (len(title), len(body), len(text), text.count("`"))
    marks = (
        "```" in body,
        "<!--" in body,
        "github.com" in body,
        re.search(r"!\[|<img", body),
        re.search(r"#\d", body),
        re.search(r"\bi\b", text),
        "`" in title,
        title[:1].islower(),
        title.endswith("."),
        re.match(r"\S+:", title),
        not (title + text).isascii(),
    )
    return [log1p(size) for size in sizes] + [float(bool(mark)) for mark in marks]
