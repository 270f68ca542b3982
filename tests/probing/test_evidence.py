"""What a probe concludes from forms that work and forms that fail."""

import itertools

from legato.legalize.targets.conditions import parse_form, spelled
from legato.probing.evidence import Failure, Observation, explanations, trusted

WRONG, REFUSED = Failure(True, "wrong"), Failure(False, "no")
RANKS = [f"rank={n}" for n in range(1, 5)]
DTYPES = [f"dtype={name}" for name in ("float16", "float32", "float64", "int32")]


def seen(choices, fails, failure=WRONG):
    return [
        Observation(parse_form(" ".join(words)), failure if fails(*words) else None, str(words))
        for words in itertools.product(*choices)
    ]


def faults(op, observations):
    return {spelled(fault.conditions) for fault in explanations(op, observations)}


def test_an_op_that_is_wrong_at_most_shapes_is_banned_unless_nothing_can_replace_it():
    observations = seen([RANKS, DTYPES], lambda rank, dtype: rank != "rank=1")
    assert faults("LRN", observations) == {""}
    assert faults("Transpose", observations) == set(RANKS[1:])


def test_an_op_that_is_wrong_at_few_shapes_keeps_the_others():
    assert faults("LRN", seen([RANKS, DTYPES], lambda rank, dtype: rank == "rank=4")) == {"rank=4"}


def test_a_setting_that_is_silently_wrong_at_some_ranks_is_banned_at_all():
    choices = [RANKS, DTYPES, ["mode=cubic", "mode=linear"]]
    observations = seen(choices, lambda rank, _, mode: mode == "mode=cubic" and rank > "rank=2")
    assert faults("Resize", observations) == {"mode=cubic"}


def test_an_op_that_always_fails_is_banned_whatever_its_samples_share():
    assert faults("LRN", seen([RANKS, ["outputs>1"]], lambda *words: True)) == {""}


def test_a_refusal_in_one_dtype_leaves_the_setting_to_the_others():
    refused = ("dtype=bool", "reduction:set")
    choices = [[*DTYPES, "dtype=bool"], ["reduction:set", "axis=0"]]
    observations = seen(choices, lambda *words: words == refused, REFUSED)
    assert faults("ScatterND", observations) == {"dtype=bool reduction:set"}


def test_of_two_causes_that_the_samples_cannot_tell_apart_a_setting_is_the_likelier():
    failing = Observation(parse_form("mode=constant rank=4"), WRONG)
    working = Observation(parse_form("mode=reflect rank=3"))
    assert faults("Pad", [failing, working]) == {"mode=constant"}


def test_a_failure_at_hard_values_is_not_put_down_to_its_shape():
    corner = Observation(parse_form("rank=5 dtype=float32"), WRONG, is_corner=True)
    found = faults("Round", [corner, *seen([RANKS, DTYPES], lambda *words: False)])
    assert found in ({""}, {"dtype=float32"})


def test_a_feature_is_trusted_only_after_several_samples():
    often = seen([RANKS, ["mode=linear"], ["axis=0", "axis=1"]], lambda *words: False)
    once = Observation(parse_form("rank=4 mode=cubic"), None, "once")
    assert trusted("Resize", [*often, once], []) == parse_form(f"{' '.join(RANKS)} mode=linear")


def test_variants_of_one_row_count_once():
    variants = [Observation(parse_form(dtype), None, f"row/{dtype}") for dtype in DTYPES]
    assert trusted("LRN", variants, []) is None


def test_what_works_by_luck_inside_a_fault_is_no_evidence():
    observations = seen([RANKS, ["mode=linear", "mode=cubic"]], lambda *words: False)
    assert trusted("Resize", observations, [parse_form("mode=cubic")]) == parse_form("mode=linear")
