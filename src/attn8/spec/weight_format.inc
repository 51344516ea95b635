// The bytes of a coded weight. The C++ core includes this file, and weight_format.py parses it.
// docs/convert.md says what the parts mean.

#ifdef ATTN8_CONSTANT
ATTN8_CONSTANT(kFormatVersion, 2)
ATTN8_CONSTANT(kHeaderBytes, 64)
ATTN8_CONSTANT(kCodeOffset, 128)
ATTN8_CONSTANT(kMostCode, 127)

// Inputs are padded to slices, and outputs to bands. A band's rows are interleaved word by word.
ATTN8_CONSTANT(kSlice, 64)
ATTN8_CONSTANT(kBand, 16)

// Without VNNI, x86 sums half of the codes of a run of words in 16 bits. Their norm is bounded.
ATTN8_CONSTANT(kRunWords, 8)
ATTN8_CONSTANT(kMostRunNorm, 224)

// The rotation mixes up to this many slices, by the prime factors of their count up to this one.
ATTN8_CONSTANT(kMostMixedSlices, 1024)
ATTN8_CONSTANT(kLargestMixedPrime, 127)
#undef ATTN8_CONSTANT
#endif

// A code has 8 bits, or 4. Then the low half of a byte is of an even word, and the high half of the
// next. Along a row, the halves at one place in the words are a path through a trellis of four
// states: a half XOR the one two before it picks a level, whose bits are inverted if the half just
// before it is above 7. The levels fit a bell curve, in a size at which every run keeps its bound.
#ifdef ATTN8_LEVELS
ATTN8_LEVELS(-56, -29, -17, -8, 1, 9, 19, 32, -38, -23, -12, -4, 5, 14, 25, 44)
#undef ATTN8_LEVELS
#endif

// The header, after the eight characters "attn8.w8".
#ifdef ATTN8_FIELD
ATTN8_FIELD(version, int32_t)
ATTN8_FIELD(outputs, int32_t)
ATTN8_FIELD(inputs, int32_t)
ATTN8_FIELD(transposed, int32_t)
ATTN8_FIELD(centred, int32_t)
ATTN8_FIELD(bits, int32_t)
// The rows that are not zero, and the mean square of their steps over their sizes.
ATTN8_FIELD(live_outputs, int32_t)
ATTN8_FIELD(noise, float)
// Of the trellis, and zero at 8 bits.
ATTN8_FIELD(states, int32_t)
// Of a convolution: its outputs, and its kernel's sizes, which are zero for an axis that it lacks.
// The matrix then has whole bands of those outputs for each tap in turn.
ATTN8_FIELD(filters, int32_t)
ATTN8_FIELD(depth, int32_t)
ATTN8_FIELD(height, int32_t)
ATTN8_FIELD(width, int32_t)
#undef ATTN8_FIELD
#endif

// What follows the header: the name and type, the bits of an item, and whether there is one for
// each padded input, and for each padded output.
#ifdef ATTN8_PART
// They multiply the tokens, and have divided the weights.
ATTN8_PART(gains, float, 32, true, false)
// It has been taken from every row.
ATTN8_PART(centre, float, 32, true, false)
ATTN8_PART(steps, float, 32, false, true)
// Zero for a row of zeros.
ATTN8_PART(inverse_sizes, float, 32, false, true)
// [band][word][row]
ATTN8_PART(codes, int32_t, bits, true, true)
#undef ATTN8_PART
#endif
