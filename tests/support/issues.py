"""Made-up issues whose labels follow from their text."""

import random

from stateward.agent.learn import Issue

PHRASES = {
    "bug": ["{} crashes on start", "Segfault in {}", "{} returns a wrong result", "{} is broken"],
    "feature": ["Add an option to {}", "Support themes in {}", "Proposal: a faster {}"],
    "question": ["How do I use {}?", "Where is {} configured?", "Can someone explain {}?"],
}
CHINESE = {
    "缺陷": ["{}启动时崩溃", "{}显示乱码", "升级后{}闪退"],
    "需求": ["希望{}增加导出", "建议给{}添加夜间模式", "{}能否支持批量操作"],
    "提问": ["请问{}怎么配置", "{}的文档在哪里", "如何使用{}"],
}
PARTS = ["parser", "editor", "cache", "server", "login", "search", "export", "sidebar", "router"]
CHINESE_PARTS = ["编辑器", "登录页", "搜索框", "播放器", "控制台", "安装包", "侧边栏"]


def history(count=90, phrases=PHRASES, parts=PARTS, seed=0):
    """Every other issue has no body."""
    rng, labels, issues = random.Random(seed), list(phrases), []
    for number in range(1, count + 1):
        label = labels[number % len(labels)]
        title, body = (rng.choice(phrases[label]).format(rng.choice(parts)) for _ in range(2))
        issues.append(Issue(number, f"{title} v{rng.randrange(99)}", body * (number % 2), (label,)))
    return issues


def as_export(issues):
    return [
        {
            "number": issue.number,
            "title": issue.title,
            "body": issue.body or None,
            "labels": [{"name": name, "color": "ffffff"} for name in issue.labels],
        }
        for issue in issues
    ]
