#include "isa/avx512_vnni.h"

namespace attn8 {

extern constinit const Kernel kernel_avx512_vnni = assemble<VnniInt8, VnniInt16>();

}  // namespace attn8
