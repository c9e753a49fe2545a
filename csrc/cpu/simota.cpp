// SimOTA's pool; each box's claims are in simota_box.cpp, and the contests in simota_contest.cpp.
#include "cpu/simota.h"

#include "cpu/assigner.h"

namespace fastdet::FASTDET_ISA {
namespace {

template <CandidateRule Rule> void mark_candidates(const AnchorTable& table, const Scene& scene, int64_t group) {
  mark_pool(table, scene, group,
            [](const auto& where, const auto& target) { return is_candidate(where, target, Rule); });
}

struct Assigner {
  using Image = Scene;
  using Matcher = BoxMatcher;

  static void read_anchors(const Simota& op, const AnchorTable& table) { table.fill(op.anchors, op.center_radius); }

  static void mark(const Simota& op, const AnchorTable& table, const Scene& scene, int64_t group) {
    (op.rule == CandidateRule::Center ? mark_candidates<CandidateRule::Center>
                                      : mark_candidates<CandidateRule::BoxOrCenter>)(table, scene, group);
  }

  static void finish(const Simota& op, const AnchorTable& table, const Scene& scene, int threads) {
    write_assignment(op, scene, threads, [&](int64_t anchor) {
      const int64_t tile = anchor / kTile;
      settle_contests(op, table, scene, tile, claim_bits(scene.claims + tile * kTile, kContested));
    });
  }
};

}  // namespace

void simota_assign(const Context& context, const Simota& op) { assign_batch<Assigner>(context, op); }

}  // namespace fastdet::FASTDET_ISA
