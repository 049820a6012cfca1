"""Compares a checkpoint's tokenizer, chat template and stop tokens with a vLLM server's, by what they do.

Their files say little: each release of Transformers saves the same tokenizer in another way.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from crosscard.errors import UsageError
from crosscard.policy import saved
from crosscard.policy.generation import Generation
from crosscard.trainer.http_api import ErrorReply, HttpApi

Tokens = list[int] | None
"""None where the request is turned down."""

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_TEXT = "It's 12345.678, I'M sure:\n\n\tdef f(x):\r\n    return  x  # Ünïcode e\u0301 \ufb01 中文 русский 🙂 "
_PIECE = 8192
_USER, _ASSISTANT = (
    {"role": "user", "content": " One? "},
    {"role": "assistant", "content": "<think>\nA\n</think>\nTwo."},
)
_TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
_CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "add", "arguments": {"x": 1}}}
_CHATS: dict[str, dict[str, Any]] = {
    "a question": {"messages": [_USER]},
    "a system prompt": {"messages": [{"role": "system", "content": "Be brief."}, _USER]},
    "a second turn": {"messages": [_USER, _ASSISTANT, _USER]},
    "a finished chat": {"messages": [_USER, _ASSISTANT], "add_generation_prompt": False},
    "a question with thinking on": {"messages": [_USER], "chat_template_kwargs": {"enable_thinking": True}},
    "a question with thinking off": {"messages": [_USER], "chat_template_kwargs": {"enable_thinking": False}},
    "a chat with tools": {
        "messages": [
            _USER,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "content": "3", "tool_call_id": _CALL["id"]},
        ],
        "tools": [{"type": "function", "function": _TOOL}],
    },
}


def load(folder: Path) -> Any:
    """The folder's tokenizer, or None where it has none that can be read without running its code."""
    import transformers

    if not any((folder / name).is_file() for name in _FILES):
        return None
    try:
        found = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each tokenizer's library has errors of its own
        if "auto_map" in (saved.read(str(folder), None, "tokenizer_config.json") or {}):  # it names code of its own
            return None
        raise UsageError(
            f"transformers cannot read the tokenizer in {folder} ({error!s:.200}). Save it again, or go on without "
            "comparing it, with --ignore-config."
        ) from error
    # A server prefers a processor's template, which older releases saved apart.
    if not (folder / "chat_template.jinja").exists() and (apart := saved.read(str(folder), None, "chat_template.json")):
        found.chat_template = apart.get("chat_template", found.chat_template)
    return found


def differences(own: Any, stops: Sequence[int], api: HttpApi, server: Generation) -> Iterator[str]:
    """`own` is the checkpoint's tokenizer, if it has one, and `stops` are its generation config's."""

    def ask(request: dict[str, Any]) -> Tokens:
        try:
            return list(api.request("POST", "/tokenize", _for_http(request))["tokens"])
        except ErrorReply:
            return None

    own = own if server.has_tokenizer else None
    if server.stops is not None:
        end = None if own is None else own.eos_token_id
        theirs = ask({"prompt": server.end_token, "add_special_tokens": False}) if server.end_token else [end]
        theirs = theirs if server.has_tokenizer and theirs and len(theirs) == 1 else [end]
        mine = {*stops, *(theirs if own is None else [end])} - {None}
        if mine != (served := {*server.stops, *theirs} - {None}):
            yield f"the stop tokens are {sorted(mine)} in the checkpoint and {sorted(served)} in the server"
    if own is None:
        return

    @cache
    def started_with() -> Any:
        try:
            return load(Path(server.tokenizer)) if server.tokenizer else None
        except UsageError:
            return None

    def compare(what: str, request: dict[str, Any]) -> Iterator[str]:
        mine, served = _answers(own, request), ask(request)
        # What the server's flags or its release make of its own files, they would make of the same files again.
        if served not in mine and (started_with() is None or _answers(started_with(), request) != mine):
            yield f"{what} {_contrast(mine[0], served, own.convert_ids_to_tokens)}"

    def vocabulary() -> Iterator[str]:
        yield from compare("the tokenizer gives", {"prompt": _TEXT})
        for start in range(0, len(own), _PIECE):
            words = own.batch_decode([[token] for token in range(start, min(start + _PIECE, len(own)))])
            yield from compare("the tokenizer gives", {"prompt": "\n".join(words)})
        try:
            beyond = api.request("POST", "/detokenize", {"tokens": [len(own)]})["prompt"]
        except ErrorReply:
            return
        if beyond:
            yield from compare("the tokenizer gives", {"prompt": beyond})

    def chats() -> Iterator[str]:
        for what, request in _CHATS.items():
            yield from compare(f"for {what}, the chat template gives", request)

    # A checkpoint with no template of its own leaves that to the server.
    if found := next(vocabulary(), None) or (own.chat_template and next(chats(), None)):
        yield found


def _answers(tokenizer: Any, request: dict[str, Any]) -> list[Tokens]:
    """What a server with this tokenizer may answer: it gives a template each message whole, or in parts."""
    if "prompt" in request:
        return [list(tokenizer(request["prompt"], verbose=False)["input_ids"])]
    in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in request["messages"]]
    found: list[Tokens] = []
    for messages in (request["messages"], in_parts):
        with suppress(Exception):  # a template raises what it likes
            text = tokenizer.apply_chat_template(
                messages,
                tools=request.get("tools"),
                add_generation_prompt=request.get("add_generation_prompt", True),
                tokenize=False,
                **request.get("chat_template_kwargs", {}),
            )
            found.append(list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]))
    return found or [None]


def _for_http(value: Any) -> Any:
    """A template takes a call's arguments as an object, and a request as a string."""
    if isinstance(value, dict):
        return {name: json.dumps(each) if name == "arguments" else _for_http(each) for name, each in value.items()}
    return list(map(_for_http, value)) if isinstance(value, list) else value


def _contrast(mine: Tokens, served: Tokens, names: Callable[[list[int]], list[str]]) -> str:
    if mine is None or served is None:
        return "an error in the checkpoint alone" if mine is None else "an error in the server alone"
    at = next((at for at, pair in enumerate(zip(mine, served, strict=False)) if pair[0] != pair[1]), None)
    at = max(0, min(len(mine), len(served)) - 1) if at is None else at
    ours, theirs = mine[at : at + 4], served[at : at + 4]
    return f"{ours} ({''.join(names(ours))!r:.80}) in the checkpoint and {theirs} in the server"
