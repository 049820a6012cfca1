"""The receiver's data path: brings each frame to the device, and hands its slot back."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator

import torch

from crosscard.errors import ChecksumError, ProtocolError
from crosscard.link.channel import Channel
from crosscard.link.messages import Message
from crosscard.sync.device import Device, Event, reached
from crosscard.sync.flat import copy, flat
from crosscard.sync.format.frames import SLOTS, check_frame
from crosscard.sync.format.packing import unpack
from crosscard.sync.messages import End, Frame, Linked, Release, Tabulate, Tabulated, Welcome
from crosscard.sync.transport.bridge import PATTERN_BYTES, Bridge, pattern
from crosscard.sync.transport.choice import make_transport
from crosscard.sync.transport.ring import map_ring

Answer = Callable[[Tabulate], Tabulated]


class Inlet:
    """The receiver's end of a transport, with the slots that frames wait in until they are written."""

    def __init__(self, channel: Channel, welcome: Welcome, device: Device) -> None:
        self._channel, self._device = channel, device
        self._transport = make_transport(welcome.transport, channel, device)
        descriptor = self._transport.open_ring()
        try:
            self._bridge = Bridge(map_ring(descriptor), device, channel.waiter)
        finally:
            if descriptor is not None:
                os.close(descriptor)
        self._queue: deque[Frame | End] = deque()
        self._uploads: deque[tuple[int, Event]] = deque()
        self._consumed: list[Event] = [device.record_event()] * SLOTS
        self._busy_since = 0.0
        self.seconds: dict[str, float] = {}

    def link(self, welcome: Welcome) -> None:
        """Try the path on the sender's known pattern, and tell the sender its speed."""
        speeds = []
        self._transport.join(self._bridge, welcome)
        if not self._transport.shares_ring:
            started = time.perf_counter()
            self._transport.receive(0, PATTERN_BYTES, self._consumed[0])
            self._channel.waiter.until(self._pattern_arrived, f"a known pattern from {self._channel.peer}")
            speeds.append(PATTERN_BYTES / (time.perf_counter() - started))
        if not self._transport.on_card:
            speeds.append(self._bridge.try_upload())
        elif not torch.equal(self._bridge.buffers[0][:PATTERN_BYTES].cpu(), pattern()):
            raise ChecksumError(f"A known pattern arrived wrong through {welcome.transport}. Run `crosscard doctor`.")
        self._channel.send(Linked(self._bridge.path, min(speeds)))

    def frames(
        self, first: Message, image_blocks: int, answer: Answer, place: Callable[[Frame], torch.Tensor] | None = None
    ) -> Iterator[tuple[Frame, torch.Tensor]]:
        """Each frame up to `End`, with its payload on the device, valid until the next is asked for.

        With `place`, a payload goes to the memory that it gives, and stays valid.
        """
        self._enqueue(first, image_blocks, answer)
        while True:
            started = time.perf_counter()
            what = f"the next frame from {self._channel.peer}"
            self._channel.waiter.until(lambda: self._pump(image_blocks, answer), what, [self._channel.socket])
            self._add("idle", started)
            frame = self._queue.popleft()
            if isinstance(frame, End):
                break
            if not self._uploads:
                self._busy_since = time.perf_counter()
            payload = self._bridge.buffers[frame.slot][: frame.size]
            kept = place(frame) if place else None
            uploaded = self._upload(frame, kept)
            self._device.wait_event(uploaded)
            if kept is not None and uploaded is None:  # it was on the device already
                copy(flat(kept), flat(payload))
            if not self._device.is_card:
                self._add("upload", self._busy_since)
            yield frame, payload if kept is None else kept
            self._consumed[frame.slot] = self._device.record_event()
            self._uploads.append((frame.slot, self._bridge.ring_is_read(uploaded)))
        self._channel.waiter.until(self._release, f"uploads to {self._device.where}")

    def wait(self, event: Event) -> None:
        self._channel.waiter.until(lambda: reached(event), f"the writes on {self._device.where}")

    def close(self) -> None:
        self._transport.close()
        self._bridge.close()

    def _pattern_arrived(self) -> bool:
        self._channel.check_alive()
        return self._transport.arrived(0)

    def _pump(self, image_blocks: int, answer: Answer) -> bool:
        self._release()
        while message := self._channel.poll():
            self._enqueue(message, image_blocks, answer)
        return bool(self._queue) and (isinstance(self._queue[0], End) or self._transport.arrived(self._queue[0].slot))

    def _enqueue(self, message: Message, image_blocks: int, answer: Answer) -> None:
        if isinstance(message, Tabulate):
            self._channel.send(answer(message))
            return
        if len(self._queue) > SLOTS:
            raise ProtocolError(f"The sender has more than {SLOTS} frames in flight.")
        if isinstance(message, End):
            self._queue.append(message)
            return
        frame = self._channel.narrow(message, Frame)
        check_frame(frame, image_blocks)
        if frame.packed and self._transport.shares_ring:
            raise ProtocolError("The sender packed a frame in shared memory, where frames are never packed.")
        self._queue.append(frame)
        self._transport.receive(frame.slot, frame.packed or frame.size, self._consumed[frame.slot])

    def _upload(self, frame: Frame, into: torch.Tensor | None) -> Event:
        host = self._bridge.host[frame.slot]
        if frame.packed:
            if self._transport.on_card:
                host[: frame.packed].copy_(self._bridge.buffers[frame.slot][: frame.packed])
            unpack(host.numpy(), frame)
        elif self._transport.on_card:
            return None
        if not self._transport.shares_ring:  # a shared ring's slot was fetched as it arrived
            self._bridge.fetch(frame.slot, frame.size, self._consumed[frame.slot])
        return self._bridge.upload(frame.slot, frame.size, self._consumed[frame.slot], into)

    def _release(self) -> bool:
        """Hand back the slots that have been uploaded, and say whether that is all of them."""
        while self._uploads and reached(self._uploads[0][1]):
            self._channel.send(Release(self._uploads.popleft()[0]))
            if self._device.is_card:
                self._busy_since = self._add("upload", self._busy_since)
        return not self._uploads

    def _add(self, stage: str, since: float) -> float:
        now = time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0.0) + now - since
        return now
