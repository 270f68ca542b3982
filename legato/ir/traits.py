"""What kind of op an op is, for the passes that treat whole kinds alike.

A list that only one rule needs stays with that rule. Quantized ops are described in `quantized/`.
"""


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Movement

# The same elements in the same order.
RESHAPES = _ops("Reshape Squeeze Unsqueeze")
# The result is the first input under other strides.
VIEWS = RESHAPES | _ops("Expand Identity Slice Transpose")
# The results hold elements of the first input, or padding, and nothing is computed.
MOVES = VIEWS | _ops("""
    CenterCropPad Compress Concat DepthToSpace Flatten Gather GatherElements GatherND Pad
    ReverseSequence SpaceToDepth Split Tile Trilu""")
GATHERS = _ops("Gather GatherElements GatherND")
SCATTERS = _ops("ScatterElements ScatterND")
CASTS = _ops("Cast CastLike")
RESIZES = _ops("Resize Upsample")
# They give sizes of their input, and read none of its elements.
SIZE_READERS = _ops("Shape Size")
# Their results follow from sizes alone.
SIZES_ONLY = SIZE_READERS | _ops("ConstantOfShape EyeLike RandomNormalLike RandomUniformLike")

# Arithmetic

# Each element of the result comes from the elements at its place, once the inputs are broadcast.
ELEMENTWISE = _ops("""
    Abs Add And Atan BitShift BitwiseAnd BitwiseXor Cast Ceil Cos Div Elu Equal Erf Exp Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish LeakyRelu Less LessOrEqual Log Max Min Mod Mul Neg
    Not Or Pow Reciprocal Relu Round Sigmoid Sin Softplus Sqrt Sub Tanh Where""")
# With the rarer ops, which most passes meet only as their formulas.
ALL_ELEMENTWISE = ELEMENTWISE | _ops("""
    Acos Acosh Asin Asinh Atanh BitCast BitwiseNot BitwiseOr Celu Clip Cosh IsInf IsNaN Mean Mish
    PRelu Selu Shrink Sign Sinh Softsign Sum Swish Tan ThresholdedRelu Xor""")
COMMUTATIVE = _ops("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Max Min Mul Or Xor")
INEQUALITIES = _ops("Greater GreaterOrEqual Less LessOrEqual")
# On integers, a divisor of zero is an error.
DIVISIONS = _ops("Div Mod")
ROUNDINGS = _ops("Ceil Floor Round")
# Their results depend only on the order of their operands' values, and on their signs.
ORDERING = INEQUALITIES | _ops("""
    ArgMax ArgMin Clip Max MaxPool Min ReduceMax ReduceMin Relu Sign TopK Unique""")
# Integer arithmetic that wraps around: the low bits of a wider result are the narrow result.
WRAPPING = _ops("""
    Add BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CumProd CumSum Einsum MatMul Mul Neg ReduceProd
    ReduceSum ReduceSumSquare Sub""")
# The reductions that repeat one elementwise op, and that op.
FOLDS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
REDUCTIONS = frozenset(FOLDS) | _ops("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSumSquare""")
EXTREMA = _ops("ReduceMax ReduceMin")

# Layers

MATRIX_PRODUCTS = _ops("Gemm MatMul")
CONVOLUTIONS = _ops("Conv ConvTranspose")
PRODUCTS = MATRIX_PRODUCTS | CONVOLUTIONS
# Each element of the result comes from a window of the input.
WINDOWS = _ops("AveragePool Conv ConvInteger LpPool MaxPool")
RECURRENT = _ops("GRU LSTM RNN")
# The inputs at which fused attention takes the keys and values of earlier tokens.
CACHES = {
    "Attention": (4, 5),
    "com.microsoft::Attention": (4,),
    "com.microsoft::GroupQueryAttention": (3, 4),
    "com.microsoft::MultiHeadAttention": (6, 7),
}
SOFTMAXES = _ops("LogSoftmax Softmax")
# What a classifier may end in, after its logits.
SCORINGS = SOFTMAXES | {"Sigmoid"}

# Control and chance

CONTROL_FLOW = _ops("If Loop")
LIST_MAKERS = _ops("""
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceMap SplitToSequence
    legato::PackedSequence legato::RowSequence""")
# In each, the ratio is the second input and the switch for training the third.
DROPOUTS = _ops("""
    Dropout org.pytorch.aten::alpha_dropout org.pytorch.aten::dropout
    org.pytorch.aten::feature_alpha_dropout org.pytorch.aten::feature_dropout""")
# Two runs may give different results.
RANDOM = DROPOUTS | _ops("""
    Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike""")

# It names a part of the graph around it, which no rewrite keeps as it is.
GRADIENT = "ai.onnx.preview.training::Gradient"
