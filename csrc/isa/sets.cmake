# The one list of instruction sets, slowest first. It drives the build, dispatch and the tests.
#
# Each has its code in NAME.cpp; the features that it needs, as the compiler names them; and one of
# its instructions, with which the build probes the toolchain.
set(avx512_features fma avx512f avx512bw avx512dq avx512vl)

attn8_instruction_set(x86 avx2 "vpmaddubsw %ymm0, %ymm0, %ymm0" avx2 fma f16c)
attn8_instruction_set(x86 avx_vnni "{vex} vpdpbusd %ymm0, %ymm0, %ymm0" avx2 fma f16c avxvnni)
attn8_instruction_set(x86 avx512 "vpmaddubsw %zmm0, %zmm0, %zmm0" ${avx512_features})
attn8_instruction_set(x86 avx512_vnni "vpdpbusd %zmm0, %zmm0, %zmm0" ${avx512_features} avx512vnni)
attn8_instruction_set(x86 amx "tilerelease" ${avx512_features} avx512vnni amx-tile amx-int8)

attn8_instruction_set(arm neon_dotprod "sdot v0.4s, v0.16b, v0.16b" dotprod)
attn8_instruction_set(arm neon_i8mm "usdot v0.4s, v0.16b, v0.16b" dotprod i8mm)
