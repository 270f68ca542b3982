"""What kind of op an op is, for the passes that treat whole kinds alike."""

# The same elements in the same order.
RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze"})
# The result is the first input under other strides.
VIEWS = RESHAPES | {"Expand", "Identity", "Slice", "Transpose"}
# The results hold elements of the first input, or padding, and nothing is computed.
MOVES = VIEWS | {
    "CenterCropPad", "Compress", "Concat", "DepthToSpace", "Flatten", "Gather", "GatherElements",
    "GatherND", "Pad", "ReverseSequence", "SpaceToDepth", "Split", "Tile", "Trilu",
}  # fmt: skip
# Each element of the result comes from the elements at its place, once the inputs are broadcast.
ELEMENTWISE = frozenset({
    "Abs", "Add", "And", "Atan", "BitShift", "BitwiseAnd", "BitwiseXor", "Cast", "Ceil", "Cos",
    "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual",
    "HardSigmoid", "HardSwish", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mod",
    "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal", "Relu", "Round", "Sigmoid", "Sin", "Softplus",
    "Sqrt", "Sub", "Tanh", "Where",
})  # fmt: skip
CASTS = frozenset({"Cast", "CastLike"})
LIST_MAKERS = frozenset({
    "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceMap",
    "SplitToSequence", "legato::PackedSequence", "legato::RowSequence",
})  # fmt: skip

# In each, the ratio is the second input and the switch for training the third.
DROPOUTS = frozenset({
    "Dropout", "org.pytorch.aten::alpha_dropout", "org.pytorch.aten::dropout",
    "org.pytorch.aten::feature_alpha_dropout", "org.pytorch.aten::feature_dropout",
})  # fmt: skip
# Two runs may give different results.
RANDOM = DROPOUTS | {
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
}  # fmt: skip

# It names a part of the graph around it, which no rewrite keeps as it is.
GRADIENT = "ai.onnx.preview.training::Gradient"
