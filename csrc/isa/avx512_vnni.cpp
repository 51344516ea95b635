#include "isa/avx512_vnni.h"

namespace attn8 {

extern constinit const Kernel kAvx512VnniKernel = assemble<VnniInt8, VnniInt16>();

}  // namespace attn8
