// Hands a block its ranks in order, a chunk at a time, without sorting those that it never asks for.
#pragma once

#include "core/ranking.h"
#include "cuda/device.h"

namespace fastdet::cuda {

// The whole block of `Threads` calls each method. The ranks are distinct.
template <int Threads> class ChunkSorter {
 public:
  FASTDET_DEVICE explicit ChunkSorter(int32_t total) : total_(total), remaining_(total) {}

  FASTDET_DEVICE int32_t remaining() const { return remaining_; }

  // The next ranks, ascending with the thread index; kNone for threads past the chunk's end.
  template <class RankAt> FASTDET_DEVICE uint64_t next(RankAt rank_at) {
    Space& space = shared<Space>();
    const uint64_t end = remaining_ <= Threads ? kNone : find_end(rank_at);
    sync_block();  // the last chunk is no longer read
    if (thread_index() == 0) space.size = 0;
    sync_block();  // the list is empty
    for (int32_t i = thread_index(); i < total_; i += Threads) {
      const uint64_t rank = rank_at(i);
      if (rank >= begin_ && rank < end) space.ranks[atomic_add(&space.size, 1)] = rank;
    }
    sync_block();  // the list is complete
    const int32_t size = space.size;
    begin_ = end, remaining_ -= size;
    return sort(thread_index() < size ? space.ranks[thread_index()] : kNone, size);
  }

 private:
  static constexpr uint64_t kNone = Ranking<float>::kNone;
  static constexpr int kBinBits = 9;
  static_assert(Threads == 1 << kBinBits, "a bin for each thread");

  struct Space {
    uint64_t ranks[Threads];
    int32_t bins[Threads], warp_totals[Threads / kWarp], size, whole_bins, in_whole_bins;
  };

  // A rank with between half a chunk and a whole one before it, by ever finer histograms.
  template <class RankAt> FASTDET_DEVICE uint64_t find_end(RankAt rank_at) const {
    Space& space = shared<Space>();
    uint64_t end = begin_;
    int32_t room = Threads;
    for (int shift = 64 - kBinBits; room > Threads / 2; shift = max(shift - kBinBits, 0)) {
      space.bins[thread_index()] = 0;
      sync_block();  // the bins are empty
      for (int32_t i = thread_index(); i < total_; i += Threads) {
        const uint64_t rank = rank_at(i), bin = (rank - end) >> shift;
        if (rank >= end && bin < Threads) atomic_add(space.bins + bin, 1);
      }
      sync_block();  // the bins are counted
      const int32_t own = space.bins[thread_index()];
      int32_t through = own;
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const int32_t earlier = shuffle(through, lane_index() + kWarp - distance);
        if (lane_index() >= distance) through += earlier;
      }
      if (lane_index() == kWarp - 1) space.warp_totals[warp_index()] = through;
      sync_block();  // each warp has its total
      for (int warp = 0; warp < warp_index(); ++warp) through += space.warp_totals[warp];
      // More ranks lie in range than there is room for, so exactly one bin overflows it.
      if (through > room && through - own <= room)
        space.whole_bins = thread_index(), space.in_whole_bins = through - own;
      sync_block();  // that bin is known
      end += uint64_t(space.whole_bins) << shift, room -= space.in_whole_bins;
    }
    return end;
  }

  // A bitonic sort of one rank a thread; those from `size` on are kNone.
  static FASTDET_DEVICE uint64_t sort(uint64_t rank, int32_t size) {
    Space& space = shared<Space>();
    for (int run = 2; run < 2 * size; run *= 2) {
      for (int distance = run / 2; distance; distance /= 2) {
        uint64_t other;
        if (distance < kWarp) {
          other = shuffle(rank, lane_index() ^ distance);
        } else {
          sync_block();  // the last exchange is read
          space.ranks[thread_index()] = rank;
          sync_block();  // this one is written
          other = space.ranks[thread_index() ^ distance];
        }
        const bool takes_lower = !(thread_index() & run) == !(thread_index() & distance);
        rank = takes_lower ? min(rank, other) : max(rank, other);
      }
    }
    return rank;
  }

  int32_t total_, remaining_;
  uint64_t begin_ = 0;
};

}  // namespace fastdet::cuda
