#include "tolerance/tolerance.h"

#include <atomic>
#include <stdexcept>

#include "tolerance/dense.h"
#include "tolerance/sparse.h"

namespace attn8 {
namespace {

constexpr int64_t kMostKeptBytes = 64 << 20;

// Kept between calls, since fresh pages cost as much as filling them.
struct Workspace {
  SparseSpace sparse;
  Head packed[2];

  // The floats are about half of what pooling needs.
  int64_t bytes() const {
    return 2 * sparse.arranged.bytes() + packed[0].bytes() + packed[1].bytes();
  }
};

bool is_plain(const Problem& problem, const Outputs& outputs) {
  const auto [batch, _, queries, width] = problem.query.values.shape;
  return !problem.sinks.given && !outputs.lse.given && std::ssize(problem.sequences) == batch &&
         batch > 0 && problem.group() > 0 && queries > 0 &&
         std::max(queries, problem.key.tokens()) < INT32_MAX;
}

void check(const Problem& problem, const Tolerance& tolerance) {
  const Array& picture = tolerance.picture;
  if (!(tolerance.error > 0 && tolerance.error < 1) || tolerance.recipes.empty())
    throw std::invalid_argument("a tolerance must be between 0 and 1, and needs a recipe");
  if (picture.given &&
      (picture.dtype != Dtype::kUint8 || picture.shape[0] != problem.query.values.shape[0] ||
       picture.shape[1] != problem.query_heads())) {
    throw std::invalid_argument("the picture needs bytes for each batch item and head");
  }
}

// For each mask: nothing if its heads have no hope of gaining from pooling.
std::vector<std::optional<Prefixes>> prefixes_to_pool(const Problem& problem, Threads threads) {
  Team team(problem, threads);
  std::vector<std::optional<Prefixes>> found(problem.mask.strides[0] ? problem.sequences.size()
                                                                     : 1);
  for (size_t i = 0; i < found.size() && problem.softcap == 0; ++i) {
    const Sequence& sequence = problem.sequences[i];
    if (std::min(sequence.queries, sequence.keys) < kFewestTokensToPool) continue;
    found[i] = find_prefixes(problem, sequence, team);
    if (found[i] && !may_repay(*found[i])) found[i].reset();
  }
  return found;
}

void draw_dense(const Problem& problem, const Sequence& sequence, int64_t head,
                const Array& pictures) {
  const Matrix picture = pictures.matrix(sequence.index, head);
  const int64_t rows = pictures.shape[2], columns = pictures.shape[3];
  const Visibility visibility(problem, sequence, head);
  for (int64_t row = 0; picture && row < rows; ++row) {
    const int64_t query = row * sequence.queries / rows;
    const Range tiles = visibility.tiles({query, query + 1});
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t tile = column * sequence.keys / columns / kTile;
      *picture.at(row, column) = tile >= tiles.begin && tile < tiles.end;
    }
  }
}

// False if something is not finite.
bool run_head(const Problem& problem, HeadId id, const std::optional<Prefixes>& prefixes,
              const Outputs& outputs, const Tolerance& tolerance, Workspace& space, Team& team,
              HeadOutcome* outcomes) {
  std::vector<std::optional<HeadOutcome>> found(problem.group());
  if (prefixes && space.sparse.arranged.begin(problem, id, *prefixes, team))
    found = run_sparse(space.sparse, space.packed[0], id, outputs, tolerance, team);
  DenseRun dense(problem, id, outputs, tolerance, space.packed, team);
  for (int64_t member = 0; member < problem.group(); ++member) {
    if (!found[member]) {
      draw_dense(problem, *id.sequence, id.key_head * problem.group() + member, tolerance.picture);
      if (!(found[member] = dense.attend(member))) return false;
    }
    outcomes[member] = *found[member];
  }
  return true;
}

}  // namespace

std::optional<std::vector<HeadOutcome>> run_within(const Problem& problem, const Outputs& outputs,
                                                   const Tolerance& tolerance, Threads threads) {
  check(problem, tolerance);
  if (!is_plain(problem, outputs)) return {};
  const std::vector<std::optional<Prefixes>> prefixes = prefixes_to_pool(problem, threads);
  const int64_t heads = problem.sequences.size() * problem.key_heads();
  std::vector<HeadOutcome> outcomes(heads * problem.group());
  std::atomic<bool> finite = true;
  run_tasks(threads, heads, [&](int64_t index, Threads helpers) {
    Team team(problem, helpers);
    thread_local std::unique_ptr<Workspace> kept;
    std::unique_ptr<Workspace> space = kept ? std::move(kept) : std::make_unique<Workspace>();
    const HeadId id{&problem.sequences[index / problem.key_heads()], index % problem.key_heads()};
    if (finite && !run_head(problem, id, prefixes[id.sequence->index % prefixes.size()], outputs,
                            tolerance, *space, team, &outcomes[index * problem.group()])) {
      finite = false;
    }
    if (space->bytes() <= kMostKeptBytes) kept = std::move(space);
  });
  if (!finite) return {};
  return outcomes;
}

}  // namespace attn8
