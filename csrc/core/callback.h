// A reference to a callable, which unlike std::function allocates nothing.
#pragma once

#include <type_traits>

namespace attn8 {

// For parameters only: it does not keep the callable alive.
template <class... Arguments>
class Callback {
 public:
  template <class Function>
    requires std::is_invocable_v<const Function&, Arguments...>
  Callback(const Function& function)
      : function_(&function), call_([](const void* own, Arguments... arguments) {
          (*static_cast<const Function*>(own))(arguments...);
        }) {}

  void operator()(Arguments... arguments) const { call_(function_, arguments...); }

 private:
  const void* function_;
  void (*call_)(const void*, Arguments...);
};

}  // namespace attn8
