"""Whether one command, given as its words, changes something beyond this machine."""

import re
from collections.abc import Callable, Iterator
from itertools import dropwhile, pairwise, takewhile

from stateward.wrap.matching.parsing import UNKNOWN, Words

_READING = ("GET", "HEAD", "OPTIONS")
_GIT_VALUES = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
# Any other `gh` command writes, so a new one or an extension counts as an effect.
_GH_LOCAL = re.compile(
    r"auth|alias|browse|completion|config|extensions?|help|search|status|version|check-update"
)
_GH_READS = re.compile(
    r"list|ls|view|status|diff|checks?|checkout|co|clone|download|watch|get|verify(-asset)?"
    r"|set-default|(field|item)-list|logs|gitignore|license|trusted-root"
    r"|trace|lint|artifacts?|approvers|issues|contributors|search|show|export|config"
)
_GH_GROUPS = ("pr", "issue", "release", "repo", "api", "workflow", "run", "gist", "label", "secret")
_NODE = r"publish|unpublish|deprecate|dist-tags?"
# For a program that manages a hosted service. A verb may have a topic before it, or a noun after.
_MANAGES = (
    r"(.+:)?((re)?deploy|destroy|remove|delete|rm|rollback|push|publish|promote|scale|(un)?set|add"
    r"|create|update|upload|put|apply|import|sync|patch|rename|move|transfer|launch|restart|run"
    r"|execute|invoke|trigger|cancel|enable|disable|bootstrap|distribute)(-[a-z-]+)?"
)
_PUSHING = re.compile(r"--push|(.*[=,])?(type=registry|push=true)(,.*)?")
_PUBLISHERS = {
    **dict.fromkeys(("npm", "pnpm", "yarn", "bun"), _NODE),
    **dict.fromkeys(("uv", "poetry", "hatch", "flit", "pdm", "rye"), "publish"),
    **dict.fromkeys(("changeset", "jsr", "deno", "vsce", "ovsx"), "publish"),
    **dict.fromkeys(("dart", "flutter", "sbt", "wasm-pack"), "publish"),
    **dict.fromkeys(
        ("docker", "podman", "buildah", "nerdctl", "docker-compose"), f"push|{_PUSHING.pattern}"
    ),
    **dict.fromkeys(("nuget", "dotnet", "pod", "buf", "choco", "cachix", "tx"), "push"),
    **dict.fromkeys(
        ("oras", "crane", "gcrane", "regctl"),
        "push|copy|cp|tag|delete|rm|attach|append|mutate|put",
    ),
    **dict.fromkeys(("cosign", "notation"), "sign|attest|attach|copy|upload|clean"),
    **dict.fromkeys(("s3cmd", "s5cmd", "azcopy"), "put|cp|copy|mv|sync|del|rm|remove|mb|rb|make"),
    **dict.fromkeys(("jf", "jfrog"), "upload|u|delete|del|move|copy|push|build-(publish|promote)"),
    **dict.fromkeys(
        ("vault", "bao", "consul", "etcdctl"), "put|write|patch|del(ete)?|destroy|revoke"
    ),
    **dict.fromkeys(("doppler", "infisical"), "set|delete|upload"),
    **dict.fromkeys(("eksctl", "kops", "velero"), "create|delete|update|upgrade|scale"),
    **dict.fromkeys(("helmfile", "skaffold", "nomad"), "apply|sync|deploy|destroy|delete|run|stop"),
    **dict.fromkeys(("eas", "fastlane"), "submit|update|deploy|deliver|supply|pilot|release|beta"),
    **dict.fromkeys(("amplify", "azd", "modal", "convex", "cap"), "deploy|publish"),
    "flux": "bootstrap|reconcile|suspend|resume|delete|push",
    "bq": "load|insert|mk|rm|cp|update",
    "sentry-cli": "new|finalize|set-commits|upload(-.+)?|delete|send-event",
    "stripe": f"{_MANAGES}|capture|confirm|post|pay|fixtures|resend|\\w+_invoice",
    "lerna": "publish|version",
    "twilio": ".+:(create|update|remove)",
    "nats": "pub|publish|put|del|rm|purge",
    "prisma": "deploy",
    "ko": "apply|publish",
    "luarocks": "upload",
    "ansible-galaxy": "publish|import",
    **dict.fromkeys(("twine", "anaconda", "conan", "cabal"), "upload"),
    **dict.fromkeys(("hf", "huggingface-cli", "argocd"), _MANAGES),
    **dict.fromkeys(("mvn", "mvnw"), r"deploy(:.+)?|release:(prepare|perform)"),
    **dict.fromkeys(("gradle", "gradlew"), r"(.*:)?publish(?!.*MavenLocal)\w*"),
    "helm": "push|install|upgrade|uninstall|delete|rollback",
    "cargo": "publish|yank|release",
    "wrangler": f"{_MANAGES}|bulk",
    "skopeo": "copy|sync|delete",
    "maturin": "publish|upload",
    "gem": "push|yank",
    "mix": r"hex\.publish",
    "goreleaser": "release",
    "mkdocs": "gh-deploy",
    **dict.fromkeys(("hg", "sl", "jj", "dvc", "git-lfs"), "push"),
    "sftp": "[^/]+",
    "svn": "commit|ci|import",
    "gt": "submit|ss|merge",
    "hub": "push|pull-request|create|fork|delete|edit|update",
    "tea": "create|comment|close|reopen|merge|approve|reject|edit|delete",
    "jira": "create|edit|move|assign|link|delete|comment|clone",
    **dict.fromkeys(("make", "just", "task", "rake"), r"(deploy|publish)([-_:].+)?"),
    **dict.fromkeys(
        ("terraform", "tofu", "terragrunt"),
        "apply|destroy|import|(un)?taint|rm|mv|push|refresh|force-unlock|new|delete",
    ),
    **dict.fromkeys(("cdk", "cdktf", "sam", "serverless", "sls", "sst", "kamal"), _MANAGES),
    **dict.fromkeys(("fly", "flyctl", "netlify", "firebase", "eb", "supabase"), _MANAGES),
    **dict.fromkeys(("railway", "pulumi"), f"{_MANAGES}|up|down|refresh"),
    **dict.fromkeys(("vercel", "vc"), f"{_MANAGES}|alias"),
    "heroku": f"{_MANAGES}|.+:(release|reset|on|off)",
    "gsutil": "cp|mv|rm|rsync|mb|rb",
    "rclone": "rcat|copy(to|url)?|move(to)?|(bi)?sync|delete(file)?|purge|(mk|rm)dirs?|dedupe",
    **dict.fromkeys(
        ("kubectl", "oc"),
        "apply|create|delete|patch|replace|scale|autoscale|set|label|annotate|expose|taint|drain"
        "|cordon|uncordon|restart|undo|pause|resume|run|exec|cp|edit|debug|approve|deny|reconcile",
    ),
}
# Pairs of words, of which neither says enough alone.
_REMOTE_GROUPS = {
    "docker": {("imagetools", "create"), ("stack", "deploy"), ("service", "update")},
    "npm": {("owner", "add"), ("owner", "rm"), ("access", "grant"), ("access", "set")},
}
_NOT_PUBLISHING = (
    "run",
    "exec",
    "test",
    "add",
    "install",
    "build",
    "view",
    "search",
    "help",
    "logs",
    "get",
    "describe",
    "plugin",
    "can-i",
    "local",
    "cache",
    "list",
)
_VALUED = re.compile(r"-[nacCps]|--(namespace|(kube-)?context|app|stack|stage|env|profile|project)")
_RELEASE_SCRIPT = re.compile(r"(publish|release|deploy)(:.+)?")
_RELEASERS = (
    "semantic-release",
    "release-it",
    "gh-pages",
    "np",
    "ansible-playbook",
    "sendmail",
    "surge",
    "apprise",
)
_TALKERS = {
    **dict.fromkeys(
        ("gh", "glab"), r"api|(pr|mr|issue|release|workflow|label) (?!merge|develop|close)"
    ),
    "curl": r"(?!(.* )?(-\w*[oODc]|--(output|remote-name|dump-header|cookie-jar)))",
}
_OWN_SCRIPT = re.compile(r"(deploy|publish|release)([-_].+)?\.sh")
# Any other command of a cloud's writes.
_CLOUD_READS = re.compile(
    r"(batch-)?(get|list|describe|show|head|lookup|search|filter|validate|print|download|assume)"
    r"(-.+)?|ls|cat|read|tail|query|scan|wait|exists|presign|what-if|start-query|info|help"
    r"|version|login|logout|update-kubeconfig"
)
# These are also the names of groups, which have commands that write.
_CLOUD_QUIET = re.compile(
    r"logs?|config|configure|auth|account|components|extension|bicep|access|emulators"
)
_CLOUD_WRITES = re.compile(
    r"(create|delete|put|set|update|add|remove|deploy|publish|execute)(-.+)?"
)
_CLOUD_VALUES = ("--profile", "--region", "--project", "--output", "--query", "--endpoint-url")
_FILTERS = ("--exclude", "--include", "--acl", "--profile", "--region", "--content-type")
_LOCAL = re.compile(r"localhost|127\.0\.0\.1|\[::1\]")
_REDIS_READS = re.compile(
    r"(?i)[hm]?get(all|range|bit)?|[hsz]?scan|h?(keys|exists|vals)|hmget|p?ttl|type|info|ping|dbsize"
    r"|[lzx](rev)?range\w*|[hlx]len|strlen|[sz]card|smembers|sismember|zscore|lindex|xinfo"
)
_SQL_READS = re.compile(r"(?i)\s*((select|show|explain|describe)\b|\\[dl])[^;]*(;\s*)?")


def writes(words: Words) -> bool:
    name = name_of(words)
    if words[-1] == "--help" and not any(word.startswith("-") for word in words[-2:-1]):
        return False
    if name in _PUBLISHERS:
        return _publishes(name, words[1:]) and not _is_dry(words)
    if name in _RULES:
        return _RULES[name](words)
    is_script = _OWN_SCRIPT.fullmatch(name) and words[0] != name
    return bool(name in _RELEASERS or is_script) and not _is_dry(words)


def only_talks(words: Words) -> bool:
    """Whether it is known to write outside, and to leave the files and branches alone."""
    name = name_of(words)
    if name == "git":
        return git_command(words)[:1] == ["push"]
    pattern = _TALKERS.get(name)
    return bool(pattern and re.match(pattern, " ".join(words[1:]), re.DOTALL) and writes(words))


def name_of(words: Words) -> str:
    """Without its folder, or a version as `npx` and `uvx` take one."""
    name = words[0].replace("\\", "/").rpartition("/")[2].lower()
    return re.sub(r"\.(exe|cmd|bat)$|(?<=.)(@|==).*", "", name)


def git_command(words: Words) -> Words:
    """From the subcommand on."""
    at = 1
    while at < len(words) and words[at].startswith("-"):
        at += 2 if words[at] in _GIT_VALUES else 1
    return words[at:]


def looks_like_gh(words: Words) -> bool:
    return len(words) > 2 and words[1] in _GH_GROUPS and words[1] != "run"


def verbs_of(words: Words) -> Words:
    """Its first words, as far as they cannot be a user's data."""
    name = name_of(words)
    if name in ("gh", "glab", "git"):
        return git_command(words)[:1] if name == "git" else words[1:3]
    return words[1:2] if name in _PUBLISHERS or _RULES.get(name) is _cloud else []


def _publishes(name: str, arguments: Words) -> bool:
    if name in ("mvn", "mvnw", "gradle", "gradlew") or any(map(_PUSHING.fullmatch, arguments)):
        return any(re.fullmatch(_PUBLISHERS[name], it) for it in arguments)
    if not _REMOTE_GROUPS.get(name, set()).isdisjoint(pairwise(arguments)):
        return True
    options = _options([name, *arguments], "wF", ("--tag", "--workspace", "--filter", "--prefix"))
    plain = [value for option, value in options if not option]
    if _PUBLISHERS[name] == _NODE:
        if _RELEASE_SCRIPT.fullmatch(next((it for it in plain if it != "run"), "")):
            return True
        if plain[1:2] == ["ls"]:
            return False
    values = [word for before, word in pairwise(arguments) if _VALUED.fullmatch(before)]
    for word in plain:
        if re.fullmatch(_PUBLISHERS[name], word):
            return True
        # The words of `make` are all targets.
        if word in _NOT_PUBLISHING and name != "make" and word not in values:
            break
    return name in ("vercel", "vc") and _has_no_verb(arguments)


def _has_no_verb(arguments: Words) -> bool:
    """Then `vercel` deploys, whatever options and folder it is given."""
    valued = ("--token", "--scope", "--cwd", "--target", "--env", "--build-env", "--meta")
    plain = (it for name, it in _options(["", *arguments], "tSebmA", valued) if not name)
    is_asking = {"--version", "-v", "-h"}.intersection(arguments)
    return not (is_asking or next(plain, "").isalpha())


def _is_dry(words: Words) -> bool:
    dry = ("--dry-run", "--dry-run=client", "--dry-run=server", "--dryrun", "--syntax-check")
    return any(it in words for it in dry) and {"--no-dry-run", "false"}.isdisjoint(words)


def _git(words: Words) -> bool:
    verb, *rest = git_command(words) or [""]
    if any(re.match(r"alias\..*\bpush\b", word) for word in words[: len(words) - len(rest)]):
        return True
    if verb in ("subtree", "lfs", "svn", "p4"):
        return not {"push", "dcommit", "submit"}.isdisjoint(rest)
    is_dry = _is_dry(words) or (verb == "push" and "-n" in rest)
    return UNKNOWN in verb or (verb in ("push", "send-pack", "send-email", "review") and not is_dry)


def _gh(words: Words) -> bool:
    options = list(_options(words, "RXHfFqtp", ("--repo", "--method", "--hostname")))
    group, verb, *rest = [*(value for name, value in options if not name), "", ""]
    if group == "api":
        return _gh_api(words, options)
    if (group, verb) == ("label", "clone"):
        return True
    if verb in ("deploy-key", "autolink"):
        verb = rest[0]
    is_command = UNKNOWN in group or re.fullmatch(r"[a-z][\w-]*", group)
    if not is_command or (not verb and group in _GH_GROUPS):
        return False
    return not (_GH_LOCAL.fullmatch(group) or group == "co" or _GH_READS.fullmatch(verb))


def _gh_api(words: Words, options: list[tuple[str, str]]) -> bool:
    names = {name for name, _ in options}
    if "graphql" in words:
        queries = [word.partition("query=")[2] for word in words if "query=" in word]
        is_seen = queries and all(re.match(r"\s*(query\b|\{)", query) for query in queries)
        return not is_seen or any(re.search(r"\bmutation\b", query) for query in queries)
    if methods := [value for name, value in options if name in ("-X", "--method")]:
        return any(method.upper() not in _READING for method in methods)
    return not names.isdisjoint(("-f", "-F", "--field", "--raw-field", "--input"))


def _curl(words: Words) -> bool:
    options = list(_options(words, "AbcCdDeEFHKmoPQrtTuUwxXyYz", ("--request",)))
    names = {name for name, _ in options}
    if any(v.upper() not in _READING for name, v in options if name in ("-X", "--request")):
        return True
    is_query = not names.isdisjoint(("-G", "--get")) and names.isdisjoint(("-:", "--next"))
    sending = r"-[FTKQ]|--(expand-)?(form(-string)?|upload-file|config|quote)"
    data = r"-d|--(expand-)?(data(-\w+)?|json)"
    return any(re.fullmatch(sending if is_query else f"{sending}|{data}", it) for it in names)


def _wget(words: Words) -> bool:
    options = _options(words, "", ("--method",))
    return any(
        name.startswith("--post-") or (name == "--method" and value.upper() not in _READING)
        for name, value in options
    )


def _httpie(words: Words) -> bool:
    plain = [word for word in words[1:] if not word.startswith("-")]
    if plain and plain[0].upper() in _READING:
        return False
    is_named = not {"POST", "PUT", "PATCH", "DELETE"}.isdisjoint(map(str.upper, plain))
    return is_named or any(re.match(r"[\w\[\].-]+(:?=(?!=)|@)", word) for word in plain[1:])


def _cloud(words: Words) -> bool:
    options = dropwhile(lambda it: it[0], _options(words, "", _CLOUD_VALUES))
    given = takewhile(lambda it: not it[0].startswith("--") or it[1], options)
    plain = [value for name, value in given if not name]
    verbs = list(takewhile(re.compile(r"[a-z][a-z\d-]*").fullmatch, plain))
    if verbs[1:] in (["cp"], ["sync"], ["rsync"]):
        return _copies(words) or plain[-1] == UNKNOWN
    if verbs[:1] == ["rest"]:
        return not {"POST", "PUT", "PATCH", "DELETE"}.isdisjoint(map(str.upper, words))
    is_safe = _cloud_reads(verbs) or any(map(_LOCAL.search, words))
    return len(verbs) > 1 and not (is_safe or _is_dry(words))


def _cloud_reads(verbs: Words) -> bool:
    """The first verb decides, since the words after it are names."""
    for at, verb in enumerate(verbs):
        if _CLOUD_READS.fullmatch(verb) or (
            not at and verb != "logs" and _CLOUD_QUIET.fullmatch(verb)
        ):
            return True
        if at and _CLOUD_WRITES.fullmatch(verb):
            return False
    return any(map(_CLOUD_QUIET.fullmatch, verbs))


def _copies(words: Words) -> bool:
    """Whether the last of its places is on another machine."""
    places = [value for name, value in _options(words, "eiFoJ", _FILTERS) if not name]
    is_remote = len(places) > 1 and re.match(r"[^/\s]{2,}:|\W:", places[-1])
    return bool(is_remote) and not _is_dry(words)


def _ssh(words: Words) -> bool:
    """What it runs there is not undone with the turn, so all but a look counts."""
    plain = [value for name, value in _options(words, "bcDEeFiJLlmOopRSWw", ()) if not name]
    looks = r"(cat|ls|tail|head|grep|df|du|ps|uptime|hostname|whoami|journalctl|true)\b[^;&|>]*"
    if len(plain) == 1:  # It runs what it is fed.
        return not any(re.fullmatch(r"-\w*[NG]\w*|git@.+|[^-.~/].*/.*", it) for it in words[1:])
    return bool(plain) and not re.fullmatch(looks, " ".join(plain[1:]))


def _database(words: Words) -> bool:
    """One on this machine is for tests, and is gone with it."""
    options = list(_options(words, "hceUupPdf", ("--host", "--command", "--execute", "--eval")))
    hosts = [it for name, it in options if name in ("-h", "--host") or "://" in it or it == UNKNOWN]
    texts = [it for name, it in options if name in ("-c", "-e", "--command", "--execute", "--eval")]
    is_remote = any(host and not _LOCAL.search(host) for host in hosts)
    return is_remote and not (texts and all(map(_SQL_READS.fullmatch, texts)))


def _broker(words: Words) -> bool:
    """As with a database, one on this machine does not count."""
    options = list(
        _options(words, "hupanbtmri", ("--user", "--pass", "--cacert", "--cert", "--key"))
    )
    hosts = [it for name, it in options if name in ("-h", "-u", "-b", "--host")]
    verb = next((it for name, it in options if not name), "")
    reads = _REDIS_READS.fullmatch(verb) or {"--scan", "--bigkeys", "-C", "-L"} & {*words}
    return any(not _LOCAL.search(host) for host in hosts) and not reads


def _migrates(words: Words) -> bool:
    """Only with an address on its command line is its database known to be elsewhere."""
    is_remote = any("://" in it and "file://" not in it and not _LOCAL.search(it) for it in words)
    verbs = {"migrate", "up", "down", "update", "apply", "rollback", "clean", "drop"}
    restores = name_of(words) in ("mongorestore", "mongoimport")
    return is_remote and (restores or not verbs.isdisjoint(words)) and not _is_dry(words)


def _mail(words: Words) -> bool:
    return any(re.fullmatch(rf"[^@\s]+@[^@\s]+|{UNKNOWN}", word) for word in words[1:])


def _powershell(words: Words) -> bool:
    return bool(re.search(r"(?i)-method:? ?(post|put|patch|delete)", " ".join(words)))


def _options(words: Words, letters: str, long: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Names and values. `letters` and `long` take a value; a word that is no option has no name."""
    rest = iter(words[1:])
    for word in rest:
        if word.startswith("--"):
            name, has_value, value = word.partition("=")
            yield name, next(rest, "") if name in long and not has_value else value
        elif word.startswith("-"):
            for at, letter in enumerate(word[1:], 2):
                if letter in letters:
                    yield f"-{letter}", word[at:].removeprefix("=") or next(rest, "")
                    break
                yield f"-{letter}", ""
        else:
            yield "", word


_RULES: dict[str, Callable[[Words], bool]] = {
    "git": _git,
    **dict.fromkeys(("gh", "glab"), _gh),
    **dict.fromkeys(("aws", "gcloud", "az", "doctl"), _cloud),
    **dict.fromkeys(("scp", "rsync"), _copies),
    **dict.fromkeys(("psql", "mysql", "mariadb", "mongosh", "mongo"), _database),
    **dict.fromkeys(("pg_restore", "createdb", "dropdb", "clickhouse-client"), _database),
    **dict.fromkeys(("redis-cli", "valkey-cli", "mosquitto_pub", "kcat"), _broker),
    **dict.fromkeys(("flyway", "liquibase", "dbmate", "goose", "migrate", "atlas"), _migrates),
    **dict.fromkeys(("mongorestore", "mongoimport"), _migrates),
    **dict.fromkeys(("mail", "mailx", "mutt", "msmtp", "swaks"), _mail),
    **dict.fromkeys(("invoke-restmethod", "invoke-webrequest", "irm", "iwr"), _powershell),
    "ssh": _ssh,
    "curl": _curl,
    "wget": _wget,
    **dict.fromkeys(("http", "https", "xh"), _httpie),
}
KNOWN = {*_RULES, *_PUBLISHERS, *_RELEASERS}
