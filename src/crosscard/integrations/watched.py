"""Lets an agent in a front end see a call to its workers that someone else makes."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any


async def watched(attribute: str, call: Callable[..., Awaitable[Any]], owner: Any, args: Any, kwargs: Any) -> Any:
    """A wrapper for `wrapt`. The `attribute` of the method's owner holds its `FrontEndEngine`, once there is one."""
    if (engine := vars(owner).get(attribute)) is None:
        return await call(*args, **kwargs)
    await asyncio.to_thread(engine.run, partial(engine.agent.watch, after=False))
    try:
        return await call(*args, **kwargs)
    finally:
        await asyncio.to_thread(engine.run, partial(engine.agent.watch, after=True))
