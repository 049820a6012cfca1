"""Compares the settings of two models: all but those that cannot matter.

Two sides seldom hold one config.json alike. They read it with other classes, and a server writes notes into it. So a
server also tells what it was given, and for a setting that only one side holds, the trainer's class reads that.
"""

import importlib
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from crosscard.policy import generation
from crosscard.policy.config_form import Form, Values, form_of, layer_kinds, levels, plain, restored, values_of
from crosscard.policy.generation import Generation

_NOT_READ_AGAIN = ("quantization_config", "auto_map", "trust_remote_code")
_WINDOWS = ("sliding_window", "use_sliding_window", "layer_types")
_RECIPES = ("sliding_window_pattern", "full_attn_idxs", "full_attention_interval")
"""What a class makes `layer_types` from, where a file has none."""


class Settings(msgspec.Struct):
    """What travels, as a dict."""

    held: Form | None = None
    """What the model computes with."""
    given: Values = {}
    """What the config was made from."""
    changed: list[str] = []
    """The settings that a server holds otherwise than its class makes of what it was given."""
    reader: str = ""
    """The config's class."""
    model_types: list[str] = []
    """From the outermost config down to the language model's."""
    longest: int | None = None
    """The most tokens that a server takes in a sequence."""
    sampling: Values | None = None
    """A live trainer's defaults."""
    generation: Generation = msgspec.field(default_factory=Generation)


def text_config(config: Any) -> Any:
    return getattr(config, "text_config", None) or config


def of_model(model: Any, requests_set_sampling: bool = True) -> dict[str, Any]:
    """The settings of a trainer's language model.

    Where its requests set the temperature, the cut-offs, the repetition penalty and the length, as TRL's do, a
    server's defaults for those do nothing.
    """
    sampling = generation.of_trainer(getattr(model, "generation_config", None), requests_set_sampling)
    return settings_of(getattr(model, "config", None)) | {"sampling": sampling}


def settings_of(config: Any) -> dict[str, Any]:
    """The settings of a config, or of a config.json's values where no class is known for them."""
    values = values_of(config)
    if not values:
        return {}
    reader = "" if isinstance(config, Mapping) else f"{type(config).__module__}:{type(config).__name__}"
    held = form_of(values, _is_older(type(config)))
    return _to_dict(Settings(held, _to_give(values), list(held.outer | held.text), reader, _model_types(values)))


def of_server(
    config: Any,
    saved: Mapping[str, Any] | None,
    overrides: Mapping[str, Any],
    longest: int | None,
    adds: Generation,
    restated: str = "",
    window: int | None = None,
) -> dict[str, Any]:
    """The settings of a server's live `config`, made from the config.json that is `saved` and from `overrides`.

    `restated` matches the settings that this server rewrites to no effect. `window` is one that it gives every layer.
    """
    values = values_of(config)
    held = form_of(values)
    given = _to_give(_merged(_declared(config, values) if saved is None else plain(saved), plain(overrides)))
    has_class = getattr(type(config), "model_type", None) != ""  # one that vLLM makes from Mistral's format has none
    if fresh := _read(type(config), given):
        # What it should hold and does not, it has dropped, or the file has changed since.
        held.text |= dict.fromkeys(fresh.text.keys() - held.text.keys() if has_class else ())
        for live, read in ((held.text, fresh.text), (held.outer, fresh.outer)):
            for name in [name for name in live if re.fullmatch(restated, name)]:
                live.pop(name)
                live.update({name: read[name]} if name in read else {})
    if window:
        kinds = [kind.replace("full_", "sliding_") for kind in layer_kinds(held.text)]
        held.text |= {"sliding_window": window, "use_sliding_window": True, "layer_types": kinds or None}
    as_read = fresh.outer | fresh.text if fresh else {}
    changed = [name for name, value in (held.outer | held.text).items() if value != as_read.get(name)]
    return _to_dict(Settings(held, given, changed, "", _model_types(values), longest, generation=adds))


def generation_of(server: Mapping[str, Any]) -> Generation:
    return msgspec.convert(server, Settings).generation


def differences(trainer: Mapping[str, Any], server: Mapping[str, Any]) -> list[str]:
    """A sentence for each setting by which the server would generate otherwise."""
    own, served = msgspec.convert(trainer, Settings), msgspec.convert(server, Settings)
    found = []
    if own.held and served.held:
        ours, theirs = _side_by_side(own, own.held, served, served.held)
        found = [
            _sentence(name, ours.get(name), theirs.get(name))
            for name in ours | theirs
            if not _same(ours.get(name), theirs.get(name))
        ]
    if own.sampling is not None:
        found += generation.against_trainer(own.sampling, served.generation)
    return found


def _side_by_side(own: Settings, held: Form, served: Settings, live: Form) -> tuple[Values, Values]:
    towers = {name.partition(".")[0] for name in held.outer | live.outer if "_config." in name}
    here, there = (towers & _parts(each) for each in (held, live))
    multimodal = bool(here & there or (held.outer and live.outer))
    ours, theirs = (each.outer | each.text if multimodal else dict(each.text) for each in (held, live))
    _read_alike(own, ours, served, theirs)
    for side in (ours, theirs):
        _within(side, served.longest)
        for name in list(side):
            # Without a tower, every axis of M-RoPE has the same position.
            if name.partition(".")[0] in here ^ there or (not multimodal and name.startswith("mrope_")):
                del side[name]
    if own.model_types and served.model_types and not _families(own) & _families(served):
        ours["model_type"], theirs["model_type"] = own.model_types[0], served.model_types[0]
    return ours, theirs


def _read_alike(own: Settings, ours: Values, served: Settings, theirs: Values) -> None:
    """Take out of `theirs` what differs only by the class that read it."""
    older = _is_older(_class_named(own.reader))
    stated, expected = _as_the_trainer_reads(own, served)
    if expected is None:  # so nothing is known of the defaults
        expected = (ours if own.reader else {}) | stated
    for name in ours.keys() | theirs.keys():
        if name not in theirs:
            theirs[name] = expected.get(name)
        elif name not in ours:
            unread = older and name.startswith("rope") and name in stated
            acts = theirs.get("sliding_window") if name in _WINDOWS else unread
            if name not in expected and not acts:  # the server's own note, or an older name that the trainer replaces
                del theirs[name]
        else:
            same_file = name not in served.changed and _same(ours[name], expected.get(name))
            # A class may put what a file says in other words or units. A number that it adds must be the same.
            shown_by_tensors = name.endswith(("hidden_size", "intermediate_size"))
            if same_file and (_is_words(ours[name]) or _same(ours[name], stated.get(name)) or shown_by_tensors):
                theirs[name] = ours[name]


def _as_the_trainer_reads(own: Settings, served: Settings) -> tuple[Values, Values | None]:
    """What the server was given, before and after the trainer's class has filled it in."""
    given, reader = served.given, _class_named(own.reader)
    if len(levels(own.given)) == 1:
        given = levels(given)[-1]
    elif len(levels(given)) == 1 and not (served.held and served.held.outer):
        given = _with_text(own.given, given)  # the server has the language model alone
    stated, read = form_of(given), _read(reader, given, _is_older(reader))
    return stated.outer | stated.text, read.outer | read.text if read else None


def _is_words(value: Any) -> bool:
    return all(isinstance(each, str) for each in (value if isinstance(value, list) else [value]))


def _within(settings: Values, longest: int | None) -> None:
    """Leave the windows as they act on a sequence of up to `longest` tokens."""
    kinds = layer_kinds(settings)
    window, switched_on, _ = (settings.pop(name, None) for name in _WINDOWS)
    first = settings.pop("max_window_layers", None)
    for recipe in _RECIPES if kinds else ():
        settings.pop(recipe, None)
    slides = any("sliding" in kind for kind in kinds) if "full_attention" in kinds else switched_on is not False
    usual = "full_attention"
    if slides and window and not (longest and isinstance(window, int) and window >= longest):
        settings["sliding_window"], usual = window, "sliding_attention"
        settings["max_window_layers"] = None if kinds else first or None
    elif not any("(sliding_attention)" in name for name in settings):  # where a layer's kind also picks its RoPE
        kinds = [usual if kind == "sliding_attention" else kind for kind in kinds]
    if set(kinds) - {usual}:
        settings["layer_types"] = kinds
    if longest and longest < (settings.get("floor_scale") or 0):  # Llama 4's, which vLLM turns off
        settings.pop("attn_temperature_tuning", None)


def _parts(form: Form) -> set[str]:
    return {name.partition(".")[0] for name, value in (form.outer | form.text).items() if value is not None}


def _model_types(values: Values) -> list[str]:
    return [str(each["model_type"]) for each in levels(values) if each.get("model_type")]


def _families(side: Settings) -> set[str]:
    return {each.removesuffix("_text") for each in (*side.model_types, *_model_types(side.given))}


def _with_text(values: Values, text: Values) -> Values:
    inner = levels(values)[1:2]
    return {k: _with_text(v, text) if v is inner[0] else v for k, v in values.items()} if inner else text


def _read(reader: Any, given: Values, older: bool = False) -> Form | None:
    try:
        values = restored(given)
        return form_of(values_of(reader.from_dict(values) if hasattr(reader, "from_dict") else reader(**values)), older)
    except Exception:  # each class has checks of its own, and there may be no class
        return None


def _class_named(reader: str) -> Any:
    module, _, name = reader.partition(":")
    try:
        found = importlib.import_module(module) if module.startswith("transformers.") else sys.modules.get(module)
    except ImportError:
        return None
    return getattr(found, name, None)


def _is_older(reader: Any) -> bool:
    return hasattr(reader, "from_pretrained") and not hasattr(reader, "standardize_rope_params")


def _declared(config: Any, values: Values) -> Values:
    """Those of its `values` that its class knows. With no file, the others cannot be told from a server's notes."""
    try:
        known = values_of(type(config)())
    except Exception:  # some classes have no defaults
        return values
    return {
        name: _declared(getattr(config, name), each) if hasattr(getattr(config, name, None), "to_dict") else each
        for name, each in values.items()
        if name in known
    }


def _merged(values: Values, changes: Values) -> Values:
    return values | {
        name: _merged(values[name], each) if isinstance(each, dict) and isinstance(values.get(name), dict) else each
        for name, each in changes.items()
    }


def _to_give(values: Values) -> Values:
    return {name: value for name, value in values.items() if name not in _NOT_READ_AGAIN}


def _to_dict(settings: Settings) -> dict[str, Any]:
    found: dict[str, Any] = msgspec.to_builtins(settings)
    return found


def _same(one: object, other: object) -> bool:
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-6)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return one == other


def _sentence(name: str, ours: Any, theirs: Any) -> str:
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        at = next(at for at in range(len(ours)) if not _same(ours[at], theirs[at]))
        name, ours, theirs = f"{name}[{at}]", ours[at], theirs[at]
    one, other = ("unset" if each is None else f"{each!r:.80}" for each in (ours, theirs))
    return f"{name} is {one} in the trainer and {other} in the server"
