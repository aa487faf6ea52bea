"""Checks a request against GitHub's published description of its REST API (@octokit/openapi)."""

import re
from functools import cache

import msgspec

from support.tools import npm_package


class Description(msgspec.Struct):
    """Left undecoded until used: all of it is 12 MB, and a test needs a few operations."""

    paths: dict[str, dict[str, msgspec.Raw]]
    components: dict[str, dict[str, msgspec.Raw]]


@cache
def description():
    file = npm_package("@octokit/openapi") / "generated" / "api.github.com.json"
    return msgspec.json.decode(file.read_bytes(), type=Description)


def pattern(template):
    """The regular expression for a path such as /repos/{owner}/{repo}."""

    def group(match):
        # GitHub lets these hold slashes, which OpenAPI cannot say.
        slashes = match[1] in ("path", "ref", "branch", "basehead")
        return f"(?P<{match[1].replace('-', '_')}>{'.+' if slashes else '[^/]+'})"

    return re.compile(re.sub(r"\{([\w-]+)\}", group, template))


def describes(method, template):
    return method.lower() in description().paths.get(template, {})


def problems(method, template, arguments, query, body):
    """What GitHub's description does not allow in this request."""
    parameters, body_schema, body_required = _operation(method, template)
    found = [f"unknown parameter {name}" for name in query if name not in parameters]
    for name, (parameter, validator) in parameters.items():
        given = {"path": arguments, "query": query}.get(parameter["in"], {})
        if name in given:
            text = given[name]
            spellings = [text, {"true": True, "false": False}.get(text, text)]
            if not any(
                map(validator.is_valid, spellings + ([int(text)] if text.isdigit() else []))
            ):
                found.append(f"{name} cannot be {text!r}")
        elif parameter["in"] == "query" and parameter.get("required"):
            found.append(f"parameter {name} is missing")
    if body is None:
        return found + ["the body is missing"] * body_required
    if body_schema is None:
        return [*found, "no body is taken"]
    if known := body_schema.schema.get("properties"):
        found += [f"unknown property {name}" for name in body if name not in known]
    return found + [error.message[:300] for error in body_schema.iter_errors(body)]


@cache
def _operation(method, template):
    from jsonschema import Draft4Validator

    operation = msgspec.json.decode(description().paths[template][method.lower()])
    parameters = {
        parameter["name"]: (parameter, Draft4Validator(parameter["schema"]))
        for parameter in _resolved(operation.get("parameters", []))
    }
    body = _resolved(operation.get("requestBody", {}))
    schema = body.get("content", {}).get("application/json", {}).get("schema")
    return parameters, schema and Draft4Validator(schema), bool(body.get("required"))


def _resolved(node):
    """Inlines references, and spells OpenAPI's `nullable` as JSON Schema does."""
    if isinstance(node, list):
        return [_resolved(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        kind, name = node["$ref"].split("/")[2:]
        return _resolved(msgspec.json.decode(description().components[kind][name]))
    plain = {key: _resolved(value) for key, value in node.items() if key != "examples"}
    return {"anyOf": [{"type": "null"}, plain]} if plain.pop("nullable", False) else plain
