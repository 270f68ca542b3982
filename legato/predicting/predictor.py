"""Running a model over data, a window of samples at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from legato.autodiff.switches import InferenceMode
from legato.data import metadata
from legato.data.dataset import Dataset
from legato.data.opening import Source, column_roles, open_pieces, title
from legato.data.reading import Reading
from legato.data.tokenizing import Tokenizing
from legato.errors import about
from legato.inputs.feeding import required_inputs
from legato.ir import Arrays, Module, Output, dims, needed
from legato.messages import some
from legato.predicting.meaning import Meaning, find_meaning
from legato.predicting.options import PredictOptions
from legato.predicting.outputs import sampled_outputs
from legato.predicting.predictions import Predictions, Samples, concatenated
from legato.progress import Progress
from legato.runtime.execute.threads import default_threads
from legato.training.options import BATCH_SIZE, BATCH_TOKENS
from legato.training.programs import PrunedProgram, Typed

_MOST_SAMPLES, _MOST_ELEMENTS = 1024, 1 << 22  # in a window, which has at least one batch
_FREE_SIZE = 256  # taken for the axes of an output that the data does not settle


class Predictor:
    def __init__(self, module: Module, path: Path | None, options: PredictOptions) -> None:
        model = Typed(module, forward := InferenceMode(module))
        self.outputs, self._left_out = sampled_outputs(model, options.of)
        graph = forward.finish([Output(y.name, y.tensor) for y in self.outputs], module.graph)
        used = needed(graph.nodes, (y.tensor for y in self.outputs))[1]
        self._reading = Reading(
            model.graph,
            [x for x in required_inputs(model.graph).values() if x in used],
            path,
            metadata.stored_preprocessing(module),
            column_roles(options.columns),
            None if options.tokenizer is None else Path(options.tokenizer),
            options.max_length,
            classes=metadata.stored_classes(module, path),
            normalized=metadata.normalized_inputs(module),
            is_streamed=True,
        )
        self._run = PrunedProgram(
            replace(module, graph=graph), options.threads or default_threads()
        )
        self._options = options
        self._shown = next((y for y in self.outputs if y.tensor.is_float), self.outputs[0])

    @cached_property
    def meaning(self) -> Meaning:
        """Only a table needs it, so a model that leaves it in doubt still gives arrays."""
        return find_meaning(self._shown, self._reading, self._options.answer)

    def windows(self, source: Source, progress: Progress) -> Iterator[Predictions]:
        """In the data's order."""
        if self._left_out:
            progress.note(f"left out, with no numbers for each sample: {some(self._left_out)}")
        with about(title(source, "data")):
            total, pieces = open_pieces(source, self._reading)
            done = cut = 0
            for data in pieces:
                for note in () if done else data.notes:
                    progress.note(note)
                size = self._batch_size(data)
                for picked in data.batches(self._window_size(data, size)):
                    cells, parts = data.cells(picked.samples, done), []
                    for batch in self._batches(data, picked.samples, size):
                        progress.count("samples", done, total)
                        parts.append((batch, self._outputs(data, batch)))
                        done += len(batch)
                    samples = Samples(cells, self._tokens(data, picked.samples))
                    yield Predictions(_in_order(parts), samples, lambda: self.meaning)
                cut += data.cut
            progress.count("samples", total, total)
        if cut:
            progress.note(f"texts that were cut to --max-length: {cut:,} of {total:,}")

    def _batch_size(self, data: Dataset) -> int:
        is_by_token = data.longest and any(y.has_free_axes for y in self.outputs)
        most = max(1, BATCH_TOKENS // int(data.longest or 1)) if is_by_token else BATCH_SIZE
        return data.fixed_batch or self._options.batch_size or min(BATCH_SIZE, most)

    def _window_size(self, data: Dataset, batch_size: int) -> int:
        free = data.longest or _FREE_SIZE
        elements = sum(dims.at_size(dims.product(y.shape), free) for y in self.outputs)
        samples = min(_MOST_SAMPLES, _MOST_ELEMENTS // max(1, elements))
        return batch_size * max(1, samples // batch_size)

    def _batches(self, data: Dataset, samples: np.ndarray, size: int) -> Iterator[np.ndarray]:
        """Texts go with those of like length, which saves padding.

        A model without a mask sees the padding, so it gets none: its answer to a text would
        depend on the others.
        """
        groups, tokens = [samples], self._reading.tokens
        if data.lengths is not None and tokens.fixed_length is None:
            groups = [samples := samples[np.argsort(data.lengths[samples], kind="stable")]]
            if tokens.mask is None:
                groups = np.split(samples, 1 + np.flatnonzero(np.diff(data.lengths[samples])))
        for group in groups:
            yield from np.split(group, range(size, len(group), size))

    def _outputs(self, data: Dataset, samples: np.ndarray) -> Arrays:
        feeds, _, tokens = data.batch(samples)
        outputs = {}
        for y, result in zip(self.outputs, self._run(feeds)):
            array = y.by_sample(result, data.fixed_batch or len(samples))
            if tokens is not None and data.lengths is not None:
                is_fixed = self._reading.tokens.fixed_length is not None
                array = y.without_padding(array, tokens.mask, is_fixed)
            outputs[y.name] = array[: len(samples)]
        return outputs

    def _tokens(self, data: Dataset, samples: np.ndarray) -> list[list[str]]:
        """Those of each text, if each token gets a class."""
        if data.lengths is None or len(self._shown.long_axes) != 2 or not self.meaning.is_by_token:
            return []
        spelled = Tokenizing(self._reading).tokenizer.id_to_token
        texts = (data.batch(sample[None]).tokens for sample in samples)
        return [list(map(spelled, text.ids[0, text.mask[0]])) for text in texts if text]


def _in_order(parts: list[tuple[np.ndarray, Arrays]]) -> Arrays:
    """Each part has the numbers of some samples, and their outputs."""
    order = np.argsort(np.concatenate([samples for samples, _ in parts]))
    return {name: concatenated([part[name] for _, part in parts])[order] for name in parts[0][1]}
