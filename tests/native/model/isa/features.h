// With its instructions in software, every set runs.
#pragma once

namespace attn8 {

constexpr auto runs_scalar = [] { return true; };
constexpr auto runs_avx2 = runs_scalar, runs_avx_vnni = runs_scalar, runs_avx512_vnni = runs_scalar,
               runs_amx = runs_scalar;

}  // namespace attn8
