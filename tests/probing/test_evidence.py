"""What a probe concludes from forms that work and forms that fail."""

import itertools

from legato.legalize.targets.conditions import parse_form, spelled
from legato.probing.evidence import Evidence, Failure
from legato.probing.priors import at_any_shape

WRONG = Failure(True, "wrong")


def form(*words):
    return parse_form(" ".join(words))


def faults(evidence):
    return [spelled(fault.conditions) for fault in evidence.faults()]


def concluded(choices, is_wrong, is_primitive=False):
    evidence = Evidence(is_primitive)
    for words in itertools.product(*choices):
        evidence.add(form(*words), WRONG if is_wrong(*words) else None)
    return set(faults(evidence))


RANKS = [f"rank={n}" for n in range(1, 5)]
DTYPES = [f"dtype={name}" for name in ("float16", "float32", "float64", "int32")]


def test_an_op_that_is_wrong_at_most_shapes_is_banned_unless_it_is_a_primitive():
    def is_wrong(rank, dtype):
        return rank != "rank=1"

    assert concluded([RANKS, DTYPES], is_wrong) == {""}
    assert concluded([RANKS, DTYPES], is_wrong, True) == set(RANKS[1:])


def test_one_same_padding_that_is_wrong_bans_the_other():
    evidence = Evidence()
    evidence.add(form("auto_pad=SAME_UPPER", "same-padding"), WRONG)
    evidence.add(form("auto_pad=SAME_LOWER", "same-padding"), None)
    assert faults(evidence) == ["same-padding"]


def test_an_unusual_setting_that_is_wrong_at_one_rank_is_banned_at_all():
    def is_wrong(rank, dtype, setting):
        return rank == "rank=4" and setting == "same-padding"

    assert concluded([RANKS, DTYPES, ["same-padding", "x"]], is_wrong) == {"same-padding"}


def test_a_setting_is_found_behind_the_sizes_at_which_it_happened_to_fail():
    evidence = Evidence()
    for rank in RANKS:
        evidence.add(form(rank, "volumetric"), WRONG)
        evidence.add(form(rank, "volumetric", "strides>2"), WRONG)
        evidence.add(form(rank, "ceil_mode:set", "strides>2"), WRONG)
        evidence.add(form(rank, "ceil_mode:set"), None)
    assert "ceil_mode:set" in faults(evidence)


def test_an_op_that_is_wrong_at_few_shapes_keeps_the_others():
    found = concluded([RANKS, DTYPES], lambda rank, dtype: rank == "rank=4")
    assert found == {"rank=4"}


def test_an_unusual_setting_that_mostly_fails_is_banned_at_every_rank():
    choices = [RANKS, DTYPES, ["mode=cubic", "mode=linear"]]
    found = concluded(choices, lambda rank, dtype, mode: mode == "mode=cubic" and rank != "rank=1")
    assert found == {"mode=cubic"}


def test_an_op_that_always_fails_is_banned_whatever_its_samples_share():
    assert concluded([RANKS, ["outputs>1"]], lambda *words: True) == {""}


def test_a_fault_that_shows_at_some_sizes_is_banned_at_all():
    kernels, strides = ([f"{name}={n}" for n in range(4)] for name in ("kernel_shape", "strides"))
    choices = [["W.computed", "W.constant"], ["group=1", "group:set"], kernels, strides]

    def is_wrong(weights, group, kernel, stride):
        shows = (kernels.index(kernel) + strides.index(stride)) % 2 == 0
        return (weights, group) == ("W.computed", "group:set") and shows

    assert concluded(choices, is_wrong) == {"W.computed group:set"}


def test_a_refusal_in_one_dtype_leaves_the_setting_to_the_others():
    evidence = Evidence()
    for dtype, setting in itertools.product([*DTYPES, "dtype=bool"], ["reduction:set", "axis=0"]):
        is_refused = (dtype, setting) == ("dtype=bool", "reduction:set")
        evidence.add(form(dtype, setting), Failure(False, "no") if is_refused else None)
    assert faults(evidence) == ["dtype=bool reduction:set"]


def test_a_refusal_of_two_settings_together_leaves_each_alone():
    evidence = Evidence()
    paddings = [
        ["same-padding", "auto_pad=SAME_UPPER"],
        ["same-padding", "auto_pad=SAME_LOWER"],
        [],
    ]
    for dtype, padding, dilation in itertools.product(DTYPES, paddings, ["dilations>1", "axis=0"]):
        is_refused = padding and dilation == "dilations>1"
        sample = form(dtype, *padding, dilation)
        evidence.add(sample, Failure(False, "no") if is_refused else None)
    assert faults(evidence) == ["dilations>1 same-padding"]


def test_the_value_of_an_attribute_is_not_taken_for_a_condition_on_an_operand():
    """Of two causes that the samples cannot tell apart, an attribute is the likelier."""
    evidence = Evidence(is_primitive=True)
    evidence.add(form("mode=constant", "rank=4"), WRONG)
    evidence.add(form("mode=reflect", "rank=3"), None)
    assert faults(evidence) == ["mode=constant"]


def test_a_fault_at_any_shape_keeps_what_only_sounds_like_a_shape_or_a_source():
    kept = form("mode=constant", "constant_value.dtype=float32", "num_outputs>1")
    assert at_any_shape(kept | form("constant", "pads.computed", "rank=4", "outputs>1")) == kept
