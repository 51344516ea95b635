// Finds a function in a library that the process has already loaded.
#pragma once

#include <string>

#if defined(_WIN32)
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace attn8 {

// Null if the library is not loaded, or lacks it.
inline void* loaded_symbol(const std::string& library, const char* name) {
#if defined(_WIN32)
  const HMODULE handle = GetModuleHandleA(library.c_str());
  return handle ? reinterpret_cast<void*>(GetProcAddress(handle, name)) : nullptr;
#else
  void* const handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return handle ? dlsym(handle, name) : nullptr;
#endif
}

}  // namespace attn8
