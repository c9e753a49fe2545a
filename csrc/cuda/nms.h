// Greedy NMS on the GPU, a chunk of sorted boxes at a time: a thread for each box, no N x N mask.
//
// A Source gives `entry(index)`. Kept boxes are listed as integers whose low 31 bits are that index.
#pragma once

#include "core/nms.h"
#include "cuda/chunk_sorter.h"

namespace fastdet::cuda {

constexpr int kNmsThreads = 512, kNmsWarps = kNmsThreads / kWarp;

template <class Real> struct Entry {
  Box<Real> box;
  Real area;
  int64_t label;
};

template <class Real> FASTDET_DEVICE Entry<Real> make_entry(const Box<Real>& box, int64_t label) {
  return {box, shape_of<IouKind::Iou>(box).area, label};
}

template <class Real, class Source> struct Suppressor {
  const Source& source;
  IouKind kind;
  Real threshold;
  int64_t* kept;

  FASTDET_DEVICE Entry<Real> entry_of(int64_t listed) const { return source.entry(Ranking<float>::index(listed)); }

  FASTDET_DEVICE bool collide(const Entry<Real>& a, const Entry<Real>& b) const {
    // Most pairs are apart, and need no division.
    if (a.label != b.label || !overlaps(a.box, b.box)) return false;
    return suppresses(Shape<Real>{a.box, a.area, 0}, Shape<Real>{b.box, b.area, 0}, kind, threshold);
  }

  // The whole block calls this. Tells whether `own` outlives kept[begin] to kept[end - 1].
  FASTDET_DEVICE bool survives(const Entry<Real>& own, bool alive, int64_t begin, int64_t end) const {
    auto& staged = shared<Entry<Real>[kNmsThreads]>();
    // The barrier also ends any earlier use of `staged`, and publishes the block's writes to `kept`.
    for (int64_t first = begin; first < end && sync_block_any(alive); first += kNmsThreads) {
      const int count = int(min<int64_t>(kNmsThreads, end - first));
      if (thread_index() < count) staged[thread_index()] = entry_of(kept[first + thread_index()]);
      sync_block();  // the kept boxes are staged
      for (int i = 0; i < count && alive; ++i) alive = !collide(staged[i], own);
    }
    return alive;
  }

  // The whole block calls this, its threads in order of score. Appends the chunk's own survivors to
  // the `count` kept so far, up to `limit`, and returns the new count.
  FASTDET_DEVICE int64_t append(const Entry<Real>& own, bool alive, int64_t listed, int64_t count,
                                int64_t limit) const {
    auto& staged = shared<Entry<Real>[kNmsThreads]>();
    auto& survivors = shared<uint32_t[kNmsWarps]>();
    if (!sync_block_any(alive)) return count;
    staged[thread_index()] = own;
    sync_warp();  // this warp's boxes are staged
    const uint32_t before = ballot(alive) & ((1u << lane_index()) - 1);
    uint32_t rivals = 0;
    for (uint32_t bits = alive ? before : 0; bits; bits &= bits - 1) {
      rivals |= uint32_t(collide(staged[warp_index() * kWarp + lowest_bit(bits)], own)) << lowest_bit(bits);
    }

    for (int warp = 0; warp < kNmsWarps && count < limit; ++warp) {
      if (warp == warp_index()) {
        // Each round settles at least one more lane, and greedy NMS is the only fixed point.
        uint32_t bits = ballot(alive);
        for (uint32_t last = 0; bits != last;) last = bits, bits = ballot(alive && !(rivals & last));
        const int64_t slot = count + bits_before_lane(bits);
        if (bits >> lane_index() & 1 && slot < limit) kept[slot] = listed;
        if (lane_index() == 0) survivors[warp] = bits;
      }
      sync_block();  // this warp's survivors are known
      count += count_bits(survivors[warp]);
      for (uint32_t bits = warp < warp_index() ? survivors[warp] : 0; bits && alive; bits &= bits - 1) {
        alive = !collide(staged[warp * kWarp + lowest_bit(bits)], own);
      }
    }
    return min(count, limit);
  }

  // The whole of NMS in one block, over `total` distinct ranks in any order. Lists `rank & listed_bits`.
  template <class RankAt>
  FASTDET_DEVICE int64_t run(int32_t total, RankAt rank_at, uint64_t listed_bits, int64_t limit) const {
    int64_t count = 0;
    for (ChunkSorter<kNmsThreads> sorter(total); sorter.remaining() && count < limit;) {
      const uint64_t rank = sorter.next(rank_at);
      const bool present = rank != Ranking<float>::kNone;
      const Entry<Real> own = present ? entry_of(rank) : Entry<Real>{};
      count = append(own, survives(own, present, 0, count), rank & listed_bits, count, limit);
    }
    return count;
  }
};

}  // namespace fastdet::cuda
