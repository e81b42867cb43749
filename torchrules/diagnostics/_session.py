"""One run under the doctor."""

from torchrules.diagnostics._model import Report
from torchrules.diagnostics._record import switchboard
from torchrules.diagnostics._record.counting import RunCounter
from torchrules.diagnostics._record.listener import Listener


class Session(Listener):
    follows_training = counts_passes = True

    def __init__(self, *, verify=False, trace_all=False, on_backward=None, on_finding=None):
        self._counter, self._passes, self._on_backward = RunCounter(), 0, on_backward
        self.count, self.counts = self._counter.count, self._counter.counts

    def start(self):
        self._counter.start()
        switchboard.connect(self)

    def backward_finished(self):
        self._passes += 1
        if self._on_backward:
            self._on_backward(self._passes)

    def stop(self, error=None):
        switchboard.disconnect(self)
        self._counter.stop()
        return Report(backward_passes=self._passes, rules=self._counter.totals())

    def why_not(self, rule):
        return []

    def why_no_gradient(self, tensors):
        return []
