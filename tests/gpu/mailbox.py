"""Letters between ranks, over gloo. Threads take them in at once, so that a mistake in NCCL's order hangs nothing."""

import pickle
import threading

import torch
import torch.distributed as dist

_TAG = 2**30 + 1


class Mailbox:
    """Every rank of the world opens one at the same point."""

    def __init__(self):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self.letters = {}  # by sender and subject; a later letter replaces an earlier one
        self._gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
        self._arrival = threading.Condition()
        self._error = None
        self._readers = [threading.Thread(target=self._read, args=(rank,), daemon=True) for rank in self.others]
        for reader in self._readers:
            reader.start()

    def send(self, rank, subject, content):
        if rank == self.rank:
            self.letters[rank, subject] = content
            return
        raw = torch.frombuffer(bytearray(pickle.dumps((subject, content))), dtype=torch.uint8)
        for part in (torch.tensor([len(raw)]), raw):
            self._gloo.send([part], rank, _TAG).wait()

    def has_arrived(self, senders, subject, within_s):
        def complete():
            return all((sender, subject) in self.letters for sender in senders)

        with self._arrival:
            self._arrival.wait_for(lambda: complete() or self._error, within_s)
        if self._error and not complete():
            raise self._error
        return complete()

    def close(self):
        for rank in self.others:
            self.send(rank, None, None)
        for reader in self._readers:
            reader.join()

    def _read(self, sender):
        subject = "any"
        while subject is not None and not self._error:
            try:
                length = torch.zeros(1, dtype=torch.int64)
                self._gloo.recv([length], sender, _TAG).wait()
                raw = torch.empty(int(length), dtype=torch.uint8)
                self._gloo.recv([raw], sender, _TAG).wait()
                subject, content = pickle.loads(raw.numpy())
                self.letters[sender, subject] = content
            except RuntimeError as error:  # the sender has gone
                self._error = error
            with self._arrival:
                self._arrival.notify_all()
