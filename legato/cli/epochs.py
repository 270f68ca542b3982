"""What `legato train` shows of its steps and epochs."""

import time
from collections import deque

from legato.cli.progress import Display
from legato.training.history import Epoch
from legato.training.loop import Observer


class TrainingDisplay(Display, Observer):
    def __init__(self) -> None:
        super().__init__()
        self._recent: deque[tuple[float, int, float]] = deque(maxlen=20)  # time, samples and loss

    def step(self, done: int, steps: int, samples: int, loss: float) -> None:
        self._recent.append((time.perf_counter(), samples, loss))
        times, counts, losses = zip(*self._recent)
        status = f"loss {sum(losses) / len(losses):.4g}"
        if times[-1] > times[0]:
            status += f"  {sum(counts[1:]) / (times[-1] - times[0]):,.1f} samples/s"
        self.count("steps", done, steps, status)

    def epoch(self, epoch: Epoch, epochs: int) -> None:
        self.note(f"epoch {epoch.epoch}/{epochs}: {scores(epoch)}")


def scores(epoch: Epoch) -> str:
    text = f"loss {epoch.loss:.4g}"
    if epoch.validation_loss is not None:
        text += f", validation loss {epoch.validation_loss:.4g}"
    if epoch.validation_accuracy is not None:
        text += f", accuracy {epoch.validation_accuracy:.2%}"
    return text
