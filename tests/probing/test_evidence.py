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


def test_an_op_that_is_wrong_at_most_shapes_is_banned():
    assert faults("LRN", seen([RANKS, DTYPES], lambda rank, dtype: rank != "rank=1")) == {""}


def test_a_failure_that_nothing_explains_bans_an_op_only_if_another_can_replace_it():
    observations = [*seen([RANKS, DTYPES], lambda *words: False), Observation(frozenset(), WRONG)]
    assert (faults("LRN", observations), faults("Transpose", observations)) == ({""}, set())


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


def test_an_elementwise_op_that_broadcasts_wrongly_keeps_its_other_forms():
    observations = seen(
        [RANKS, DTYPES, ["broadcast", "static"]], lambda *words: "broadcast" in words
    )
    assert faults("Mod", observations) == {"broadcast"}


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


def test_the_ranks_between_two_that_work_are_trusted():
    ends = seen([["rank=1", "rank=4"], ["axis=0", "axis=1"]], lambda *words: False)
    assert trusted("LRN", ends, []) == parse_form(" ".join(RANKS))


def test_a_version_is_blamed_only_by_a_sample_that_differs_in_nothing_else():
    working = seen([RANKS, ["since=13"]], lambda *words: False)
    form = parse_form("rank=2 since=11")
    assert faults("LRN", [*working, Observation(form, REFUSED, "LRN/opset11")]) == {"since=11"}
    assert faults("LRN", [*working, Observation(form, REFUSED, "LRN")]) != {"since=11"}


def test_a_peculiarity_that_sizes_may_spare_is_blamed_as_a_whole():
    choices = [RANKS, DTYPES, ["partial-indices", "axis=0"]]

    def fails(rank, dtype, setting):
        return setting == "partial-indices" and (RANKS.index(rank) + DTYPES.index(dtype)) % 2

    assert faults("GatherElements", seen(choices, fails, REFUSED)) == {"partial-indices"}


def test_a_guess_that_later_ones_make_needless_is_dropped():
    """The first failures all have SAME_UPPER, but the last one shows what they share."""
    upper, lower = (f"auto_pad=SAME_{side} negative-padding" for side in ("UPPER", "LOWER"))
    observations = [
        *seen([[upper], RANKS, DTYPES], lambda *words: True),
        *seen([[lower], RANKS, DTYPES], lambda *words: "dtype=float32" in words),
        *seen([["auto_pad=SAME_LOWER", "auto_pad=VALID"], RANKS, DTYPES], lambda *words: False),
        *seen([["auto_pad=SAME_UPPER"]], lambda *words: False),
    ]
    assert faults("Conv", observations) == {"negative-padding"}


def test_at_fixed_sizes_a_few_refusals_do_not_ban_a_peculiarity_that_mostly_works():
    choices = [RANKS, DTYPES, ["depthwise", "group=1"], ["dilations>1", "pads>0"]]
    refused = ("rank=3", "dtype=float32", "depthwise", "dilations>1")
    observations = seen(choices, lambda *words: words == refused, REFUSED)
    (fault,) = explanations("Conv", observations, at_fixed_sizes=True)
    assert fault.conditions > parse_form("depthwise")


def test_at_fixed_sizes_no_wrong_result_of_an_essential_op_goes_without_a_fault():
    kinds = ("bool", "float16", "float32", "int8", "int32", "int64", "uint8", "uint32")
    choices = [[f"{side}dtype={kind}" for kind in kinds] for side in ("", "out.")]
    observations = seen(choices, lambda *words: words == ("dtype=uint8", "out.dtype=float32"))
    (fault,) = explanations("Cast", observations, at_fixed_sizes=True)
    assert fault.conditions == parse_form("dtype=uint8 out.dtype=float32")


def test_a_refusal_is_not_put_down_to_the_values():
    failing = Observation(parse_form("extreme rank=1"), REFUSED)
    assert faults("Cast", [failing, Observation(parse_form("rank=2"))]) == {"rank=1"}
