"""Batches from the user's own code."""

import pytest

import legato
from tests.classifier import classifier, samples

DATA = samples(10)
BATCHES = [{name: a[start : start + 4] for name, a in DATA.items()} for start in (0, 4, 8)]


@pytest.mark.parametrize("batches", [BATCHES, [tuple(batch.values()) for batch in BATCHES]])
def test_they_train_as_the_same_arrays_do_also_when_resumed(batches, tmp_path):
    flags = {"accumulate": 2, "validate": batches}
    legato.train(classifier(), batches, checkpoint=tmp_path, **flags)
    got = legato.train(classifier(), batches, epochs=2, checkpoint=tmp_path, resume=True, **flags)
    expected = legato.train(classifier(), DATA, epochs=2, batch_size=4, shuffle=False, **flags)
    assert (got[0].to_onnx(), got[1]) == (expected[0].to_onnx(), expected[1])


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (iter(BATCHES), "only once"),
        ([], "no batches"),
        ([*BATCHES, BATCHES[2] | {"labels": [0, 3]}], "batch 3: 'labels' holds 3 at sample 1"),
        ([BATCHES[0], 7], "batch 1: it must be a dict"),
    ],
)
def test_bad_batches_are_refused_before_the_first_step(batches, message):
    with pytest.raises(legato.LegatoError, match=message):
        legato.train(classifier(), batches, dry_run=True)
