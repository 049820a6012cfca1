"""The receiver's data path: brings each frame to the device, and hands its slot back."""

import os
import time
from collections import deque
from collections.abc import Iterator

import torch

from crosscard.errors import ChecksumError, ProtocolError
from crosscard.sync.control.channel import Channel
from crosscard.sync.control.messages import End, Frame, Linked, Message, Release, Welcome
from crosscard.sync.device import Device, Event, reached
from crosscard.sync.format.frames import SLOTS, check_frame
from crosscard.sync.format.packing import unpack
from crosscard.sync.transport.bridge import PATTERN_BYTES, Bridge, pattern
from crosscard.sync.transport.group import Group
from crosscard.sync.transport.ring import create_ring, map_ring


class Inlet:
    def __init__(self, channel: Channel, welcome: Welcome, device: Device) -> None:
        self._channel, self._device = channel, device
        self._group = None if welcome.transport == "shm" else Group(welcome.transport, channel, device)
        # A collective lands its frames in a ring of the receiver's own.
        descriptor, channel.descriptor = create_ring() if self._group else channel.descriptor, None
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
        if self._group:
            self._group.join(welcome)
            started = time.perf_counter()
            self._start_arrival(self._group, 0, PATTERN_BYTES)
            self._channel.waiter.until(self._pattern_arrived, f"a known pattern from {self._channel.peer}")
            speeds.append(PATTERN_BYTES / (time.perf_counter() - started))
        if not self._on_card:
            speeds.append(self._bridge.try_upload())
        elif not torch.equal(self._bridge.buffers[0][:PATTERN_BYTES].cpu(), pattern()):
            raise ChecksumError(f"A known pattern arrived wrong through {welcome.transport}. Run `crosscard doctor`.")
        self._channel.send(Linked(self._bridge.path, min(speeds)))

    def frames(self, first: Message, image_blocks: int) -> Iterator[tuple[Frame, torch.Tensor]]:
        """Each frame up to `End`, with its payload on the device, valid until the next is asked for."""
        self._enqueue(first, image_blocks)
        while True:
            started = time.perf_counter()
            what = f"the next frame from {self._channel.peer}"
            self._channel.waiter.until(lambda: self._pump(image_blocks), what, [self._channel.socket])
            self._add("idle", started)
            frame = self._queue.popleft()
            if isinstance(frame, End):
                break
            if not self._uploads:
                self._busy_since = time.perf_counter()
            uploaded = self._upload(frame)
            self._device.wait_event(uploaded)
            if not self._device.is_card:
                self._add("upload", self._busy_since)
            yield frame, self._bridge.buffers[frame.slot][: frame.size]
            self._consumed[frame.slot] = self._device.record_event()
            self._uploads.append((frame.slot, uploaded))
        self._channel.waiter.until(self._release, f"uploads to {self._device.where}")

    def wait(self, event: Event) -> None:
        self._channel.waiter.until(lambda: reached(event), f"the writes on {self._device.where}")

    def close(self) -> None:
        if self._group:
            self._group.close()
        self._bridge.close()

    @property
    def _on_card(self) -> bool:
        return self._group is not None and self._group.on_card

    def _pattern_arrived(self) -> bool:
        self._channel.check_alive()
        return self._arrived(0)

    def _pump(self, image_blocks: int) -> bool:
        self._release()
        while message := self._channel.poll():
            self._enqueue(message, image_blocks)
        return bool(self._queue) and (isinstance(self._queue[0], End) or self._arrived(self._queue[0].slot))

    def _enqueue(self, message: Message, image_blocks: int) -> None:
        if len(self._queue) > SLOTS:
            raise ProtocolError(f"The sender has more than {SLOTS} frames in flight.")
        if isinstance(message, End):
            self._queue.append(message)
            return
        frame = self._channel.narrow(message, Frame)
        check_frame(frame, image_blocks)
        if frame.packed and not self._group:
            raise ProtocolError("The sender packed a frame in shared memory, where frames are never packed.")
        self._queue.append(frame)
        if self._group is None:
            self._bridge.fetch(frame.slot, frame.size)
        elif frame.size:
            self._start_arrival(self._group, frame.slot, frame.packed or frame.size)

    def _start_arrival(self, group: Group, slot: int, size: int) -> None:
        with self._device.side_stream(self._consumed[slot], "arrivals"):
            group.start(slot, (self._bridge.buffers if group.on_card else self._bridge.host)[slot][:size])

    def _arrived(self, slot: int) -> bool:
        return self._group.finished(slot) if self._group else self._bridge.fetched(slot)

    def _upload(self, frame: Frame) -> Event:
        host = self._bridge.host[frame.slot]
        if frame.packed:
            if self._on_card:
                host[: frame.packed].copy_(self._bridge.buffers[frame.slot][: frame.packed])
            unpack(host.numpy(), frame)
        elif self._on_card:
            return None
        if self._group:
            self._bridge.fetch(frame.slot, frame.size)
        return self._bridge.upload(frame.slot, frame.size, self._consumed[frame.slot])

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
