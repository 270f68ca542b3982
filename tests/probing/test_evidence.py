"""What a probe concludes from forms that work and forms that fail."""

import itertools

from legato.probing.evidence import Evidence, Failure

WRONG = Failure(True, "wrong")


def concluded(choices, is_wrong, is_primitive=False):
    evidence = Evidence(is_primitive)
    for words in itertools.product(*choices):
        evidence.add(frozenset(words), WRONG if is_wrong(*words) else None)
    return {fault.conditions for fault in evidence.faults()}


RANKS = [f"rank={n}" for n in range(1, 5)]
DTYPES = [f"dtype={name}" for name in ("float16", "float32", "float64", "int32")]


def test_an_op_that_is_wrong_at_most_shapes_is_banned_unless_it_is_a_primitive():
    def is_wrong(rank, dtype):
        return rank != "rank=1"

    assert concluded([RANKS, DTYPES], is_wrong) == {frozenset()}
    assert concluded([RANKS, DTYPES], is_wrong, True) == {frozenset({r}) for r in RANKS[1:]}


def test_one_same_padding_that_is_wrong_bans_the_other():
    evidence = Evidence()
    evidence.add(frozenset({"auto_pad=SAME_UPPER", "same-padding"}), WRONG)
    evidence.add(frozenset({"auto_pad=SAME_LOWER", "same-padding"}), None)
    assert [fault.conditions for fault in evidence.faults()] == [{"same-padding"}]


def test_an_unusual_setting_that_is_wrong_at_one_rank_is_banned_at_all():
    def is_wrong(rank, dtype, setting):
        return rank == "rank=4" and setting == "same-padding"

    assert concluded([RANKS, DTYPES, ["same-padding", "x"]], is_wrong) == {
        frozenset({"same-padding"})
    }


def test_a_setting_is_found_behind_the_sizes_at_which_it_happened_to_fail():
    evidence = Evidence()
    for rank in RANKS:
        evidence.add(frozenset({rank, "volumetric"}), WRONG)
        evidence.add(frozenset({rank, "volumetric", "strides>2"}), WRONG)
        evidence.add(frozenset({rank, "ceil_mode:set", "strides>2"}), WRONG)
        evidence.add(frozenset({rank, "ceil_mode:set"}), None)
    assert {"ceil_mode:set"} in [fault.conditions for fault in evidence.faults()]


def test_an_op_that_is_wrong_at_few_shapes_keeps_the_others():
    found = concluded([RANKS, DTYPES], lambda rank, dtype: rank == "rank=4")
    assert found == {frozenset({"rank=4"})}


def test_an_unusual_setting_that_mostly_fails_is_banned_at_every_rank():
    choices = [RANKS, DTYPES, ["mode=cubic", "mode=linear"]]
    found = concluded(choices, lambda rank, dtype, mode: mode == "mode=cubic" and rank != "rank=1")
    assert found == {frozenset({"mode=cubic"})}


def test_an_op_that_always_fails_is_banned_whatever_its_samples_share():
    assert concluded([RANKS, ["outputs>1"]], lambda *words: True) == {frozenset()}


def test_a_fault_that_shows_at_some_sizes_is_banned_at_all():
    kernels, strides = ([f"{name}={n}" for n in range(4)] for name in ("kernel_shape", "strides"))
    choices = [["W.computed", "W.constant"], ["group=1", "group:set"], kernels, strides]

    def is_wrong(weights, group, kernel, stride):
        shows = (kernels.index(kernel) + strides.index(stride)) % 2 == 0
        return (weights, group) == ("W.computed", "group:set") and shows

    assert concluded(choices, is_wrong) == {frozenset({"W.computed", "group:set"})}


def test_a_refusal_in_one_dtype_leaves_the_setting_to_the_others():
    evidence = Evidence()
    for dtype, setting in itertools.product([*DTYPES, "dtype=bool"], ["reduction:set", "axis=0"]):
        is_refused = (dtype, setting) == ("dtype=bool", "reduction:set")
        evidence.add(frozenset({dtype, setting}), Failure(False, "no") if is_refused else None)
    assert [fault.conditions for fault in evidence.faults()] == [{"dtype=bool", "reduction:set"}]


def test_a_refusal_of_two_settings_together_leaves_each_alone():
    evidence = Evidence()
    paddings = [
        ["same-padding", "auto_pad=SAME_UPPER"],
        ["same-padding", "auto_pad=SAME_LOWER"],
        [],
    ]
    for dtype, padding, dilation in itertools.product(DTYPES, paddings, ["dilations>1", "axis=0"]):
        is_refused = padding and dilation == "dilations>1"
        form = frozenset({dtype, *padding, dilation})
        evidence.add(form, Failure(False, "no") if is_refused else None)
    assert [fault.conditions for fault in evidence.faults()] == [{"dilations>1", "same-padding"}]
