// The operations of a step, each with the name by which Python asks for it. The includer defines
// ATTN8_OP. The core relies on the order of the groups.

// These take many tokens at once.
ATTN8_OP(kLinear, "linear")
ATTN8_OP(kAttend, "attend")

// These move a token's row. kAppend writes to a cache, a group for each head.
ATTN8_OP(kLoad, "load")
ATTN8_OP(kLoadWeight, "load_weight")
ATTN8_OP(kStore, "store")
ATTN8_OP(kAppend, "append")

ATTN8_OP(kFill, "fill")

// These have one operand. kMean and kNormalize work on each group.
ATTN8_OP(kCopy, "copy")
ATTN8_OP(kSqrt, "sqrt")
ATTN8_OP(kRsqrt, "rsqrt")
ATTN8_OP(kTanh, "tanh")
ATTN8_OP(kSigmoid, "sigmoid")
ATTN8_OP(kSilu, "silu")
ATTN8_OP(kGelu, "gelu")
ATTN8_OP(kGeluTanh, "gelu_tanh")
ATTN8_OP(kRelu, "relu")
ATTN8_OP(kMean, "mean")
ATTN8_OP(kNormalize, "normalize")

// These have two.
ATTN8_OP(kAdd, "add")
ATTN8_OP(kSub, "sub")
ATTN8_OP(kMul, "mul")
ATTN8_OP(kDiv, "div")
