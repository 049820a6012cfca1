"""Which of a server's lines are worth a person's attention."""

import re
from collections.abc import Sequence

_CONTROL_ROUTES = (
    "health|version|server_info|get_world_size|is_paused|is_sleeping|pause|resume|sleep|wake_up|collective_rpc"
    "|reset_(?:prefix|encoder|mm)_cache|weight_info|update_weight_version"
    "|init_weight_transfer_engine|start_weight_update|update_weights|finish_weight_update"
    "|ready|plugin_weight_update|v1/crosscard"
)
_ROUTINE = re.compile(
    rf"""(?:\([\w .=-]+\)\ | \[[\w :.-]+\]\ )? (?:
        INFO:\ +\S+\ -\ "(?:GET|POST)\ /(?:{_CONTROL_ROUTES})/?(?:\?\S*)?\ HTTP/[\d.]+"\ 200\ OK
      | Cache\ flushed\ successfully! | Weight\ version\ changed\.\ old_version=.*
      | (?:INFO|WARNING)\ [\d :-]+\ \[[\w./:]+\]\ (?:
            Resetting\ (?:prefix|encoder|multi-modal)\ cache\.\.\.
          | Successfully\ reset\ prefix\ cache
          | reset_connector\ called\ but\ no\ KV\ connector\ is\ configured\.
          | setting\ pause\ state\ to\ \w+
          | wake\ up\ the\ engine\ with\ tags:\ \['scheduling'\]
          | Waiting\ for\ in-flight\ requests\ to\ complete\ before\ sleeping\.\.\.
        )
    )""",
    re.VERBOSE,
)
_EXCEPTION = re.compile(r"\b[\w.]{0,80}(?:Error|Exception): .*")
_LAST_LINES = 15
_EXCEPTIONS = 5


def is_routine(line: str) -> bool:
    """Whether the line only reports that one of a sync's control requests succeeded."""
    return _ROUTINE.fullmatch(line) is not None


def engine_died(tail: Sequence[str]) -> bool:
    """vLLM exits with status 0 after that, so only its output tells."""
    return any("EngineDeadError: " in line for line in tail)


def last_words(tail: Sequence[str]) -> list[str]:
    """The last lines, led by the latest exceptions before them: vLLM ends with "See root cause above"."""
    earlier, last = tail[:-_LAST_LINES], list(tail[-_LAST_LINES:])
    raised = {found[0]: line for line in earlier if (found := _EXCEPTION.search(line))}
    causes = [line for exception, line in raised.items() if not any(exception in each for each in last)]
    return [*causes[-_EXCEPTIONS:], "...", *last] if causes else last
