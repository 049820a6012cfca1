"""Released messages whose fields were renamed. msgspec lets nothing wrap a struct's constructor."""

from typing import Any

from crosscard._released import with_keywords
from crosscard.sync.control import messages


class _StandIn(type):
    """A class that builds, and passes for, the message of today."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.build(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.today)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.today, name)


def _stand_in(today: type, **renamed: str) -> type:
    build = with_keywords(today, renamed)
    return _StandIn(today.__name__, (), {"today": today, "build": build, "__signature__": build.__signature__})


Admit = _stand_in(messages.Admit, door="local_socket")
Hello = _stand_in(messages.Hello, seat="location")
