"""The module's side of anycastd.core.kernel.Tables."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from anycastd.core.flows import Stray, ack_number, whether_it_exists
from anycastd.datapath.tcprst import Device, Table

_OPEN = 0


class ModuleTables:
    def __init__(self, device: Device) -> None:
        self._device = device

    def judge(self, questions: Sequence[bytes]) -> bytes:
        return self._device.judge(questions) if questions else b""

    def locate(self, flows: Sequence[bytes]) -> Sequence[int | None]:
        return list(map(ack_number, self._device.locate(list(map(whether_it_exists, flows)))))

    def announce(self, flows: Sequence[bytes]) -> Sequence[bytes]:
        return list(itertools.compress(flows, self._device.put(Table.ANNOUNCED, flows, _OPEN)))

    def withdraw(self, flows: Sequence[bytes]) -> None:
        self._device.delete(Table.ANNOUNCED, flows)

    def announced(self) -> Iterator[Sequence[bytes]]:
        return ([flow for flow, _ in batch] for batch in self._device.entries(Table.ANNOUNCED))

    def learn(self, slot: int, flows: Sequence[bytes]) -> int:
        return self._device.put(Table.LEARNED, flows, slot).count(0)

    def forget(self, flows: Sequence[bytes]) -> None:
        self._device.delete(Table.LEARNED, flows)

    def learned(self) -> Iterator[Sequence[tuple[bytes, int]]]:
        return self._device.entries(Table.LEARNED)

    def release(self, stray: Stray) -> bool:
        return False

    def set_down(self, slots: Collection[int]) -> None:
        self._device.set_down(slots)

    def set_speakers(self, numbers: Mapping[int, int]) -> None:
        raise NotImplementedError("the module runs in no cluster with sites")

    def probe_answers(self, slots: Collection[int]) -> Mapping[int, tuple[int, int]]:
        answers = self._device.probe_answers()
        return {slot: answers[slot] for slot in slots}
