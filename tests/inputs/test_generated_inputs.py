import numpy as np
import pytest

import legato
from legato.errors import InputError, ModelError
from legato.inputs.generate import Draw, generate_inputs
from tests import oracles
from tests.textual import noise, parsed


def generated(model, variant=0, **sizes):
    """Inputs that onnxruntime takes, with finite results."""
    feeds = generate_inputs(legato.load(model).module, sizes, variant)
    assert all(np.isfinite(y).all() for y in oracles.on_onnxruntime(model, feeds))
    return feeds


def test_each_name_gets_its_own_size_above_one_unless_it_is_fixed():
    model = parsed("(float[n, a, b] x, float[m, a] z) => (float[n, a, b] y) { y = Relu(x) }")
    for variant in range(3):
        feeds = generated(model, variant)
        (n, a, b), (m, also_a) = feeds["x"].shape, feeds["z"].shape
        assert a == also_a and len({n, a, b, m}) == 4 and min(n, a, b, m) > 1
    assert generated(model, a=1, n=7)["x"].shape == (7, 1, 9)
    np.testing.assert_array_equal(generated(model)["x"], generated(model)["x"])
    with pytest.raises(InputError, match="no symbolic dimension 'q'; choose from n, a, b, m"):
        generated(model, q=2)


def test_indices_cover_the_smallest_table_that_they_reach():
    model = parsed(
        """(int32[n, 200] ids) => (float[n, 200, 2] y, float[n, 200, 2] z) {
            wide = Cast<to = 7>(ids)
            shifted = Add(wide, two)
            y = Gather(large, ids)
            z = Gather(small, shifted)
        }""",
        large=noise(50, 2), small=noise(12, 2), two=np.int64(2),
    )  # fmt: skip
    assert set(generated(model)["ids"].flat) == set(range(10))


def test_indices_are_followed_into_a_branch():
    model = parsed(
        """(bool c, int64[99] i) => (float[99] y) { y = If(c) <
            then_branch = a () => (float[99] p) { p = Gather(table, i) },
            else_branch = b () => (float[99] q) { q = Gather(table, i) }> }""",
        table=noise(3),
    )
    assert set(generated(model)["i"]) == {0, 1, 2}


def test_labels_lie_within_a_symbolic_number_of_classes():
    model = parsed(
        "(float[99, c] x, int64[99] t) => (float y) { y = SoftmaxCrossEntropyLoss(x, t) }"
    )
    assert set(generated(model, c=3)["t"]) == {0, 1, 2}


def test_a_mask_is_known_by_its_use_and_pads_all_rows_but_the_first():
    model = parsed(
        "(int64[n, s] keep) => (float[n, s] y) { f = Cast<to = 1>(keep)  y = Sub(one, f) }",
        one=np.float32(1),
    )
    mask = generated(model)["keep"]
    assert mask[0].all() and mask[1, 0] == 1 and mask[1, -1] == 0
    assert (np.diff(mask) <= 0).all()


def test_lengths_lie_within_the_axis_that_they_are_compared_with():
    model = parsed(
        """(float[9, s] x, int64[9, 1] n) => (bool[9, s] y) {
            shape = Shape(x)
            size = Gather(shape, one)
            steps = Range(zero, size, one)
            y = Less(steps, n)
        }""",
        zero=np.int64(0), one=np.int64(1),
    )  # fmt: skip
    lengths = generated(model, s=40)["n"]
    assert lengths.max() == 40 and 20 <= lengths.min() < 40


def test_state_under_a_root_is_positive_and_settings_are_moderate():
    model = parsed(
        """(float[50] v, float[50] g, float[3] scales, float lr) => (float[50] y) {
            old = Mul(v, beta)  new = Mul(g, g)  sum = Add(old, new)  y = Sqrt(sum) }""",
        beta=np.float32(0.9),
    )
    feeds = generated(model)
    assert feeds["v"].min() > 0 > feeds["g"].min()
    assert feeds["scales"].min() >= 0.5 and feeds["scales"].max() < 1 and 0 < feeds["lr"] < 0.01


def test_images_grow_until_they_fit_the_strides_and_channels_fit_the_weights():
    model = parsed(
        """(float[n, c, h, w] x) => (float[n, 3, h, w] y) {
            down = Conv<strides = [16, 16]>(x, k)
            up = ConvTranspose<strides = [16, 16]>(down, k)
            y = Add(x, up)
        }""",
        k=noise(2, 3, 16, 16),
    )
    _, channels, height, width = generated(model)["x"].shape
    assert channels == 3 and height != width and height % 16 == width % 16 == 0
    with pytest.raises(ModelError, match=r"node 'n2'.*h=17.*--dim"):
        generated(model, h=17)


def test_a_dimension_that_is_named_as_a_sum_is_one():
    model = parsed(
        "(float[2, p] a, float[2, s] b, float[2, t] c) => (float[2, t] y) "
        "{ ab = Concat<axis = 1>(a, b)  y = Add(ab, c) }"
    )
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "p + s"
    assert [x.shape[1] for x in generated(model).values()] == [7, 9, 16]


def test_what_cannot_be_generated_asks_for_input():
    model = parsed("(string[2] x) => (string[2] y) { y = Identity(x) }")
    with pytest.raises(InputError, match="cannot generate strings for input 'x'; give it by"):
        generated(model)


def test_a_branch_gets_its_selector_and_a_size_that_fits():
    text = """(float[?,1,?] x, float[2,?,3] state, int64 rate) => (y, z) { c = Equal(rate, fast)
        y = If(c) <then_branch = t () => (float[] p) { p = Conv(x, w) },
            else_branch = e () => (float[] q) { q = Neg(x) }>
        m = ReduceMean(x)  first = Gather<axis = 2>(x, zero)  z = Add(state, first) }"""
    model = parsed(text, fast=16000, zero=0, w=np.ones((1, 1, 40), np.float32))
    feeds = generate_inputs(legato.load(model).module)
    assert feeds["rate"] == 16000 and feeds["x"].shape[2] >= 40
    assert feeds["state"].shape[1] == len(feeds["x"])


def test_a_decoder_with_a_cache_gets_a_mask_over_both_and_positions_that_go_on():
    text = """(int64[b,n] input_ids, int64[b,total] attention_mask, int64[b,n] position_ids,
        float[b,2,past,width] past_key) => (y) { e = Gather(table, input_ids)
        k = Transpose<perm = [0, 2, 1, 3]>(e)  y = Concat<axis = 2>(past_key, k) }"""
    feeds = generate_inputs(legato.load(parsed(text, table=np.ones((9, 2, 5), np.float32))).module)
    (_, new), (_, _, past, width) = feeds["input_ids"].shape, feeds["past_key"].shape
    assert width == 5 and feeds["attention_mask"].sum(1).tolist() == [past + new] * 2
    assert feeds["position_ids"][1].tolist() == list(range(past, past + new))


def grouped_attention(operands, width):
    text = f"""(float[1, 1, {width}] q, float[1, 1, 24] k, float[1, 1, 3, width] past)
        => (y, a, b) {{ y, a, b = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1> ({operands}, past, past, last, total) }}"""
    return parsed(text, domains=["com.microsoft"], last=np.int32([3]), total=np.int32(4))


@pytest.mark.parametrize(("operands", "width"), [("q, k, k", 48), ("q, , ", 96)])
def test_the_cache_of_grouped_attention_is_as_wide_as_a_head(operands, width):
    model = grouped_attention(operands, width)
    feeds = generated(model)
    assert feeds["past"].shape == (1, 1, 3, 24)
    with pytest.raises(legato.LegatoError, match="widths of a head"):
        legato.Session(model).run(None, feeds | {"past": noise(1, 1, 3, 1)})


@pytest.mark.parametrize(
    ("body", "is_negative"),
    [
        ("y = Gather(x, i)", True),
        ("y = GatherElements(x, i)", True),
        ("j = Cast<to = 6>(i)  y = ScatterElements(x, j, x)", True),
        ("y = Gather(table, i)", False),
        ("t = Neg(table)  y = Gather(t, i)", False),
        ("g = GatherElements(x, i)  f = Cast<to = 1>(i)  y = Add(g, f)", False),
    ],
)
def test_indices_for_a_comparison_count_from_the_end_but_token_ids_do_not(body, is_negative):
    text = f"(float[9, 4] x, int64[9, 4] i) => (y) {{ {body} }}"
    module = legato.load(parsed(text, table=np.ones((9, 4), np.float32))).module
    indices = generate_inputs(module, draw=Draw())["i"]
    assert (indices.min() < 0) == is_negative and indices.min() >= -9 and 0 < indices.max() < 9
    assert generate_inputs(module)["i"].min() >= 0
