// Stages that run one after another on one team of threads: a block, or a whole stack of them.
#pragma once

#include "core/stage.h"

namespace attn8 {

class Program {
 public:
  struct Part {
    Stage stage;
    std::vector<int> arrays;  // Which of the program's are the stage's.
  };

  // Throws std::invalid_argument if a part names an array that is not among these.
  Program(std::vector<Part>, int arrays);

  int arrays() const { return is_appended_.size(); }
  bool appends_to(int array) const { return is_appended_[array]; }

  // Returns the number of tokens that each layer has widened, or nothing, before any stage has
  // run, if the call does not fit. Between stages it calls `poll`, which may throw.
  std::optional<std::vector<int64_t>> run(const StageCall&, Callback<> poll, Threads) const;

 private:
  std::vector<Part> parts_;
  std::vector<bool> is_appended_;
  int64_t layers_ = 0, attentions_ = 0;
};

}  // namespace attn8
