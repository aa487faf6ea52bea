"""Pydantic AI: `Agent(..., capabilities=[StatewardDurability()])`."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, partial
from inspect import isawaitable
from typing import Any, cast
from weakref import WeakValueDictionary, finalize

from stateward._util.extras import needs
from stateward.errors import InvalidInputError, RunPausedError
from stateward.runs.conversation import (
    Conversation,
    Declared,
    Detailed,
    Work,
    idempotency_key,
    returned_by,
)
from stateward.runs.frames import annotate
from stateward.runs.run import current_run
from stateward.values import fingerprint

with needs("pydantic-ai", "The Pydantic AI integration"):
    from pydantic import TypeAdapter
    from pydantic_ai import (
        AbstractToolset,
        AgentRunResult,
        DeferredToolRequests,
        DeferredToolResults,
        RunContext,
        SystemPromptPart,
        ToolDefinition,
        ToolDenied,
        UserError,
        WrapperToolset,
    )
    from pydantic_ai.agent import AbstractAgent, EventStreamHandler
    from pydantic_ai.capabilities import (
        AbstractCapability,
        CapabilityOrdering,
        CombinedCapability,
        ToolSearch,
        WrapRunHandler,
    )
    from pydantic_ai.capabilities.abstract import leaf_capabilities
    from pydantic_ai.durable_exec import (
        BaseDurabilityCapability,
        CallToolResult,
        DurabilityEngineSpec,
        DurableOperation,
        DurableOperationBackend,
        JournalOperationNamer,
        ModelRequestId,
        ToolsetCallToolId,
        durable_unit_scope,
        record_durable_unit,
        replay_scope,
    )
    from pydantic_ai.models import Model
    from pydantic_ai.tools import AgentDepsT

    from stateward.integrations._pydantic_results import keep_objects, with_objects
    from stateward.integrations._pydantic_usage import Spending

__all__ = ["StatewardDurability", "idempotency_key"]

_GIVEN = "given-"
# Fields of the framework's classes that differ in each attempt, or that no model is sent.
_IGNORED = {
    "authorization_token",
    "conversation_id",
    "headers",
    "metadata",
    "model_id",
    "origin",
    "run_id",
    "timestamp",
    "timing",
    "tool_call_id",
}


_adapter = cache(TypeAdapter[Any])


class _Codec:
    """The framework's `JSON_CODEC` drops the aliases by which a model is shown a tool's result."""

    def dump(self, tp: Any, value: Any) -> Any:
        return _adapter(tp).dump_python(value, mode="json", by_alias=tp is CallToolResult)

    def load(self, tp: Any, payload: Any) -> Any:
        return _adapter(tp).validate_python(payload)


class StatewardDurability(BaseDurabilityCapability[AgentDepsT]):
    """Makes the agent's model requests steps of the current run, and its tool calls effects.

    `read_only` and `idempotent` name tools, beside those whose annotations say so. With
    `approvals=False`, a tool that needs approval is left to the program, and does not pause.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="Stateward",
        durable_unit_noun="step",
        durable_container_noun="run",
        codec=_Codec(),
        journal_discovery=False,  # Or a server's changed tool would go unnoticed.
        control_flow_error_types=(RunPausedError,),
        nondeterminism_error_types=(RunPausedError,),
        _records_unit_failures=True,
    )

    def __init__(
        self,
        *,
        read_only: Iterable[str] = (),
        idempotent: Iterable[str] = (),
        approvals: bool = True,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._declared, self._approvals = Declared(read_only, idempotent), approvals
        self._given: WeakValueDictionary[str, Model] = WeakValueDictionary()
        self._conversations: dict[tuple[object, str | None], Conversation] = {}
        self._built: dict[int, dict[str, Any]] = {}

    @property
    def in_durable_context(self) -> bool:
        return True  # Outside a run the agent is refused, so that it never goes unprotected.

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        named = copy.copy(self)
        named.name = self.name or agent.name or "agent"
        return super(StatewardDurability, named).for_agent(agent)

    def get_durable_operation_backend(self) -> DurableOperationBackend[Any]:
        return _Backend(self)

    def conversation(self, ctx: RunContext[Any] | None) -> Conversation:
        known = ctx and self._conversations.get((current_run(), ctx.run_id))
        return known or Conversation(self.name, self._declared)

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        conversation = Conversation(self.name, self._declared)
        self._conversations[conversation.run, ctx.run_id] = conversation
        try:
            with replay_scope():
                result = await super().wrap_run(ctx, handler=handler)
        except Exception:
            conversation.end_by_error()
            raise
        finally:
            self._conversations.pop((conversation.run, ctx.run_id), None)
        conversation.require_going()
        await conversation.end_turn()
        return result

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        results, conversation = DeferredToolResults(), self.conversation(ctx)
        await conversation.end_turn()
        for call in requests.approvals if self._approvals else ():
            arguments = call.args_as_dict()
            refusal = await conversation.refusal(call.tool_name, call.tool_call_id, arguments)
            results.approvals[call.tool_call_id] = ToolDenied(refusal) if refusal else True
        return results

    # Other engines tell their workers of each model and toolset beforehand, by an id. Here they
    # are taken as each run comes to them, so an agent needs no ids, and a run can bring its own.

    def _bind_models(self, agent: AbstractAgent[AgentDepsT, Any]) -> None:
        if agent.model is not None:
            super()._bind_models(agent)

    @property
    def _registered_models(self) -> dict[str, Model]:
        return {**super()._registered_models, **self._given}

    def _find_model_id(self, model: Model) -> str | None:
        try:
            return super()._find_model_id(model)
        except UserError:
            self._given[name := f"{_GIVEN}{id(model)}"] = model
            return name

    def _bind_to_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> None:
        pass

    def get_wrapper_toolset(
        self, toolset: AbstractToolset[AgentDepsT]
    ) -> AbstractToolset[AgentDepsT]:
        return toolset.visit_and_replace(lambda leaf: self._wrap_leaf_toolset(leaf) or leaf)

    def _wrap_other_leaf_toolset(self, ts: Any) -> WrapperToolset[AgentDepsT] | None:
        return self._build_function_toolset(ts) if ts._executes_tools else None

    def _build_dynamic_toolset(self, toolset: Any) -> Any:
        """Notes what it builds, since a call does not say which function it is for."""
        noted = copy.copy(toolset)

        async def build(ctx: RunContext[Any]) -> Any:
            built = toolset.toolset_func(ctx)
            built = await built if isawaitable(built) else built
            if built is not None:
                built.apply(lambda leaf: self.built(ctx).update(_tools_of(leaf)))
            return built

        noted.toolset_func = build
        return super()._build_dynamic_toolset(noted)

    def built(self, ctx: RunContext[Any]) -> dict[str, Any]:
        """By name, the tools that dynamic toolsets have given this run of the agent."""
        if (key := id(ctx.usage)) not in self._built:
            finalize(ctx.usage, self._built.pop, key, None)
        return self._built.setdefault(key, {})

    def _companion_capabilities(self) -> list[AbstractCapability[AgentDepsT]]:
        return [_AddedToolsets(self), *super()._companion_capabilities()]

    def _validate_runtime_capabilities(
        self, ctx: RunContext[AgentDepsT], capabilities: Sequence[AbstractCapability[AgentDepsT]]
    ) -> None:
        super()._validate_runtime_capabilities(ctx, capabilities)
        wraps = any(each._can_wrap_toolset for each in _others(capabilities))
        if wraps and not _may_add_tools(ctx):
            raise InvalidInputError(
                "A capability that wraps the toolset came with the run, too late for the tools "
                "that it adds to be made durable. Give it to the Agent instead."
            )


class _AddedToolsets(AbstractCapability[AgentDepsT]):
    """Protects the toolsets that other capabilities add, which the innermost one never sees."""

    def __init__(self, durability: StatewardDurability[AgentDepsT]) -> None:
        self._durability = durability

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def for_run(self, ctx: RunContext[AgentDepsT]) -> AbstractCapability[AgentDepsT]:
        """Each capability costs time at every hook, so this one stays only where it is needed."""
        return self if _may_add_tools(ctx) else CombinedCapability([])

    def get_wrapper_toolset(
        self, toolset: AbstractToolset[AgentDepsT]
    ) -> AbstractToolset[AgentDepsT]:
        return self._durability.get_wrapper_toolset(toolset)


def _may_add_tools(ctx: RunContext[Any]) -> bool:
    """Whether a capability of the agent's wraps the toolset, or could become one that does."""
    assert ctx.agent
    return any(
        each._can_wrap_toolset or type(each).for_run is not AbstractCapability.for_run
        for each in _others(leaf_capabilities(ctx.agent.effective_root_capability))
    )


def _others(capabilities: Iterable[AbstractCapability[Any]]) -> list[AbstractCapability[Any]]:
    known = ToolSearch | StatewardDurability | _AddedToolsets
    return [each for each in capabilities if not isinstance(each, known)]


@dataclass
class _Backend(DurableOperationBackend[Any]):
    durability: StatewardDurability[Any]

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> "_Operation":
        return _Operation(self.durability, operation)

    def config_for_tool(self, operation: object, *, tool: object, tool_name: str) -> Any:
        return {}

    def registrations(self) -> tuple[()]:
        return ()


class _Operation:
    def __init__(
        self, durability: StatewardDurability[Any], operation: DurableOperation[Any, Any, Any]
    ) -> None:
        self._durability, self.operation = durability, operation

    async def __call__(self, params: Any, *, config: object = None) -> Any:
        operation, executed = self.operation, False
        ctx = getattr(params, "ctx", None) or params.run_context
        conversation, kind = self._durability.conversation(ctx), operation.operation_id

        async def work(can_store: Callable[[Any], bool] | None = None) -> Any:
            nonlocal executed
            executed = True
            with durable_unit_scope():
                payload = operation.result_codec.dump(outcome := await operation.handler(params))
            if can_store:
                keep_objects(outcome, cast(Any, payload), can_store)
            return payload

        try:
            if isinstance(kind, ModelRequestId):
                payload = await self._request(conversation, kind, params, work)
            elif isinstance(kind, ToolsetCallToolId):
                is_mcp, is_dynamic = kind.toolset_kind == "mcp", kind.toolset_kind == "dynamic"
                built = self._durability.built(ctx).get(params.name) if is_dynamic else None
                payload = await _call_tool(conversation, params, work, is_mcp, built)
                return with_objects(payload, operation.result_codec.load)
            else:
                # Events come in no fixed order, so a new one is no sign that another has changed.
                name = JournalOperationNamer(self._durability.name).operation_name(kind)
                name = name.partition(f".{_GIVEN}")[0]
                digest = fingerprint(_content(params))
                name += f":{digest[:8]}" * (operation.config_role == "event")
                payload = await conversation.step(name, digest, work, ctx.deps, ctx.metadata)
        finally:
            record_durable_unit(executed=executed)
        return operation.result_codec.load(payload)

    async def _request(
        self, conversation: Conversation, kind: ModelRequestId, params: Any, work: Work
    ) -> Any:
        async def send() -> Any:
            payload = await work()
            response = payload.get("response", payload)
            used = {key: response["usage"][key] for key in ("input_tokens", "output_tokens")}
            model = ":".join(filter(None, [response["provider_name"], response["model_name"]]))
            annotate(usage={"model": model, **used})
            return payload

        asked = params.model_request_parameters
        model = params.run_context.model
        settings = (model.settings or {}) | (params.model_settings or {})
        settings |= {"extra_headers": None, "timeout": None}  # They change no reply.
        deps = params.run_context.deps
        parts: dict[Any, Any] = dict(enumerate(params.messages))
        parts |= {
            "model": (model.system, kind.model_name, settings, params.attempt),
            "instructions": [
                conversation.computed(part.content, deps) if part.dynamic else part.content
                for part in asked.instruction_parts or ()
            ],
            "tools": (asked.function_tools, asked.native_tools),
            "output": (asked.output_mode, asked.output_object, asked.output_tools),
        }
        name = f"{self._durability.name}.model"
        hosted = [tool.id for tool in asked.native_tools if tool.kind == "mcp_server"]
        content = partial(_sent, conversation, params.run_context)
        # The handler of a stream's events runs inside it.
        shared = {"deps": deps, "metadata": params.run_context.metadata} if kind.streaming else {}
        return await conversation.request(name, parts, content, send, hosted=hosted, **shared)


def _tools_of(toolset: object) -> dict[str, Any]:
    tools = getattr(toolset, "tools", None)
    return tools if type(tools) is dict else {}


async def _call_tool(
    conversation: Conversation, params: Any, work: Any, is_mcp: bool, built: object
) -> Any:
    tool, spending = getattr(params, "tool", None), Spending(params.ctx.usage)
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    takes_ctx = getattr(schema, "takes_ctx", not is_mcp)
    tools = _tools_of(getattr(tool, "toolset", None))
    returns = returned_by(function := getattr(schema or built, "function", None))
    work = partial(work, partial(conversation.can_store, returns=returns, tool=function))

    async def call() -> Any:
        had = set(tools)
        payload = await (spending.count(work) if takes_ctx else work())
        if added := sorted(tools.keys() - had):
            payload["added"] = added
        is_plain = payload.keys() == {"kind", "result"} and payload["kind"] == "tool_return"
        return payload["result"] if is_plain else Detailed(None, payload)

    definition = getattr(params, "tool_def", None) or params.tool.tool_def
    hints, sent = definition.annotations, params.ctx._tool_call
    outcome = conversation.tool(
        sent.tool_name if sent else params.name,
        params.ctx.tool_call_id,
        sent.args_as_dict() if sent else params.tool_args,
        call,
        read_only=bool(hints and hints.read_only),
        idempotent=bool(hints and hints.idempotent),
        deps=params.ctx.deps,
        metadata=params.ctx.metadata,
        returns=returns,
        function=function,
        takes_deps=takes_ctx,
        is_alone=all(len(getattr(it, "tool_calls", ())) < 2 for it in params.ctx.messages[-1:]),
    )
    if type(value := await spending.restore(outcome)) is not Detailed:
        return {"kind": "tool_return", "result": value}
    if missing := [name for name in value.details.pop("added", ()) if name not in tools]:
        conversation.require_accepted(
            f"the tool {params.name!r} added {missing[0]!r} to its toolset, and a replay skips "
            "that. Add it beforehand, and hide it with `prepare` until it is wanted."
        )
    return value.details


def _sent(conversation: Conversation, ctx: RunContext[Any], value: Any) -> Any:
    """A system prompt that the agent was not given as text is one that a function has made."""
    content, agent = _content(value), ctx.agent
    for at, part in enumerate(getattr(value, "parts", ())):
        if type(part) is SystemPromptPart and part.content not in getattr(
            agent, "_system_prompts", ()
        ):
            content["parts"][at]["content"] = conversation.computed(part.content, ctx.deps)
    return content


def _content(value: Any) -> Any:
    """Unset fields are left out too, so that a new version's additions change nothing."""
    kind = type(value)
    if kind in (list, tuple):
        return [_content(item) for item in value]
    if kind is dict:
        return {key: _content(item) for key, item in value.items()}
    if isinstance(value, RunContext):
        return None
    if kind is ToolDefinition:
        return [value.name, value.description, value.parameters_json_schema, value.strict]
    if not (is_dataclass(value) and kind.__module__.startswith("pydantic_ai.")):
        return value
    names = ["parts"] if hasattr(value, "parts") else [field.name for field in fields(value)]
    found = ((name, getattr(value, name)) for name in names if name not in _IGNORED)
    return {name: _content(item) for name, item in found if item is not None}
