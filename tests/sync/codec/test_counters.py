from collections import deque

from crosscard.sync.codec.triton.counters import Counters
from crosscard.sync.device import Device


def test_a_counter_starts_at_zero_and_keeps_its_count_while_32_more_are_taken(device):
    counters, unread = Counters(Device(device)), deque()
    for number in range(1, 200):
        counter = counters.take()
        assert counter.on_card.data_ptr() % 16 == 0
        counter.on_card[:1].add_(number)
        unread.append((counter, number))
        if len(unread) > 32:
            counter, added = unread.popleft()
            counter.fetch()
            assert counter.read(lambda event: event.synchronize()) == added
